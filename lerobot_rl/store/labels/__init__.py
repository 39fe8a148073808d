"""What is said about episodes beside their steps: tasks, values that are given once, and corrections."""
