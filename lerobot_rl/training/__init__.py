"""The learner loop, with its checkpoints and metrics."""
