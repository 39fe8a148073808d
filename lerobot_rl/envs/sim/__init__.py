"""Simulators, each with its scripted expert."""
