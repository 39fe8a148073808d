"""Teleoperators: a person's devices, and a scripted operator."""
