"""Showing what is in a dataset."""
