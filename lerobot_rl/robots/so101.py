"""How an SO-101's end effector is driven. The real arm and its simulator share this, so that a policy fits both."""

import numpy as np

# Lengths are in metres in the base's frame: x ahead, y to the arm's left, z up from the table. Boxes are [low, high].
STEP_SIZE = 0.01
WORKSPACE = np.array([[0.11, -0.1, 0.006], [0.29, 0.1, 0.11]])
GRIPPER_OPEN, GRIPPER_CLOSED = 0.7, -0.175  # radians; open leaves 6.7 cm between the fingertips

# Fingers down, with the moving one on the -y side, so that they stay square to an object wherever the arm turns.
HAND_DOWN = np.array([0.5, 0.5, 0.5, -0.5])
ELBOW_UP = np.array([0.0, 0.0, 0.0, 1.5, -1.5])
