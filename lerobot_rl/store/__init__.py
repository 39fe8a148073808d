"""A buffer's folder: its files, commits, labels, derived columns and copies."""
