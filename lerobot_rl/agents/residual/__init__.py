"""RL fine-tuning of a frozen base policy."""
