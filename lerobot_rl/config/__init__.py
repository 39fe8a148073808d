"""Typed options, their resolver, and the registry. None of it needs torch."""
