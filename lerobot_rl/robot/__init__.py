"""Serial arms: buses, calibration, kinematics, cameras, input devices, and servos in software."""
