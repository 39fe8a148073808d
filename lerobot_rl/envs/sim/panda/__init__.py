"""gym-hil's Franka Panda."""
