"""The `lerobot-rl` command. Only this package knows Hydra or a config."""
