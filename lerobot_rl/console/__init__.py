"""The operator's pages and their server: the live console, and the review of episodes."""
