"""Fakes and harnesses that tests, benchmarks and users share. Some need the `dev` extra."""
