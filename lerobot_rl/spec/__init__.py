"""What an episode is made of: its keys, its metadata, and what its numbers mean."""
