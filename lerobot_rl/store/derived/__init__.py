"""Columns computed from the recorded data and kept beside it, outside the schema and the record's checksums."""
