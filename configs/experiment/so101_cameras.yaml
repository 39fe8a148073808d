# @package _global_
# SAC from two cameras and the arm's own state, through a frozen ResNet-18, with 20 demonstrations.
defaults:
  - override /agent: sac
  - override /dataset: scripted

env:
  cameras: true
agent:
  backbone: true
  stages: 2
  n_step: 3
  imitation: 0.2
  lr: 1.0e-3
  hidden: [128, 128]
batch_size: 128
offline_steps: 0
online_steps: 20000
log_every: 250
eval:
  every: 5000
  videos: 1
