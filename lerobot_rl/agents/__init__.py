"""Agents, and the networks that they share."""
