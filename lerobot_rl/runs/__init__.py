"""Runs put together from typed options: training, evaluation, recording, and each end of the link."""
