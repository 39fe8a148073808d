"""Imitation by flow matching."""
