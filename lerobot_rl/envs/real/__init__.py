"""A real arm as an env."""
