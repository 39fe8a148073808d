"""A buffer's folder: its bytes, its commits and its locks."""
