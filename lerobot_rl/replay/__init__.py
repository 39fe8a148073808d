"""`ExperienceReplay`, its views, and every way to sample."""
