"""Hydra's config files. The package installs this folder as `lerobot_rl.configs`."""
