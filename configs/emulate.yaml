defaults:
  - _self_

arm: so101               # or so100, with Feetech servos; or koch, with Dynamixels
scene: true              # put the simulated SO-101, a cube and two cameras behind the Feetech servos
image_size: 64
faults:                  # the chance of each for each reply
  drop: 0.0
  corrupt: 0.0
  echo: 0.0
  late: 0.0
  noise: 0.0
fail: null               # overheat, overload or unplug, at the elbow
fail_after: 10.0         # seconds
seed: 0
