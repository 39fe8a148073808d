"""LeRobot's policies as agents."""
