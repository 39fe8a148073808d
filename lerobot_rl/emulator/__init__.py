"""An arm for those who have none: servos in software, with a simulated scene behind them.

No lag or droop is put in. Both follow from these constants:

- Geometry and masses: MuJoCo Menagerie's `robotstudio_so101`. The centres of mass are estimates.
- The STS3215's duty, motor, friction, viscosity and inertia: the 7.4 V model of https://github.com/Rhoban/bam. Its fits
  differ: beside our 1.21 N·m/A and 2.68 Ω, another gives 1.18 and 2.48.
- Backlash: https://robonine.com/?p=1141 measured 0.8 to 0.9°, where the datasheet says at most 0.5°.
- The wrist roll's stops, 338° apart: public SO-101 recordings.
- Feetech's factory registers: the maker's table, as others have transcribed it. That has the phase's multi-turn bit
  clear. Here it is set, since LeRobot clears it, so some servos must come with it.
- Dynamixel's factory registers: ROBOTIS's manual for the XL330-M288, used for every model.
- LeRobot's registers: LeRobot 0.7.1.
- Transmission: 10 µs a byte, as at 1 Mbaud, and each servo's return delay.

These are guesses: the USB turnaround, heating and cooling, the supply's resistance, the inertia and drag within the
backlash, when an overload ends, a Dynamixel's motor, and the cameras' latency and noise.

Left out are the I and D terms, acceleration limits, over-current protection, a Dynamixel's overload, flexing parts, and
collisions of the arm with itself.
"""
