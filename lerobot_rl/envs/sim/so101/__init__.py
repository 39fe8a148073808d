"""The simulated SO-101."""
