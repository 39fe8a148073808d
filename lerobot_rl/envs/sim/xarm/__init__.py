"""The xArm of the simxarm datasets."""
