"""Datasets: readers for other projects' files, the rules that make episodes of them, the cache, and export."""
