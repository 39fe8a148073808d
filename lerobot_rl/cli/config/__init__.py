"""From arguments and experiment files to typed options. Nothing else knows Hydra."""
