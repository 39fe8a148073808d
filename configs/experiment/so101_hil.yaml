# @package _global_
# HIL-SERL on the simulated SO-101: 20 demonstrations, and a scripted operator who takes over when the policy strays.
defaults:
  - so101_rlpd
  - override /teleop: scripted

fps: 40                  # four times real time, which a learner on one core keeps up with
