"""The import's rules: what a recording's keys and flags mean, whichever reader it came from."""
