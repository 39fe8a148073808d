# @package _global_
# HIL-SERL on the simulated SO-101: 20 demonstrations, and a scripted operator who takes over when the policy strays.
defaults:
  - so101_rlpd
  - override /teleop: scripted

online_steps: 6000
fps: 40                  # four times real time, which a learner on one core keeps up with
