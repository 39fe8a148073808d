"""The serial bus, and the protocols of Feetech and Dynamixel servos."""
