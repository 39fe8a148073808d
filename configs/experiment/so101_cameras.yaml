# @package _global_
# SAC from two cameras and the arm's own state, through a frozen ResNet-18, with 50 scripted demonstrations.
defaults:
  - override /agent: sac
  - override /dataset: scripted

env:
  cameras: true
dataset:
  count: 50
  noise: 0.1
agent:
  backbone: microsoft/resnet-18
  stages: 2
  hidden: [128, 128]
  lr: 5.0e-4
  n_step: 3
  imitation: 1.0         # on a CPU's budget of updates, the critics alone do not get there
batch_size: 128
offline_steps: 0
online_steps: 8000
log_every: 250
eval:
  every: 2000
  videos: 1
