"""All that opens an older format, and nothing else. docs/format.md has each format's versions."""
