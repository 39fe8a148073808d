"""The shipped experiments. The package installs this folder as `lerobot_rl.configs`."""
