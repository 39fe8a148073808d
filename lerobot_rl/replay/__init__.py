"""Replay: the folder on disk, the one write path, and every way to sample."""
