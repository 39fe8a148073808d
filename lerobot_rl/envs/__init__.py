"""Environments: any Gymnasium env behind TorchRL's interface, and the SO-101, xArm and Panda simulators."""
