"""The SO-101 arm: its model and kinematics."""
