# @package _global_
# From a buffer.pkl in the layout of xarm_lift_medium to scores and videos, from pixels.
defaults:
  - override /env: xarm_lift

dataset:
  path: data/xarm_lift_medium/buffer.pkl
batch_size: 128
offline_steps: 3000
eval:
  every: 1000
