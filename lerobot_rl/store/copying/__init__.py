"""Copies of buffers that keep what is stored as it is: backups, selections, merges and repairs."""
