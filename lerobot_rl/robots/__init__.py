"""Serial arms: buses, calibration, kinematics, cameras and input devices."""
