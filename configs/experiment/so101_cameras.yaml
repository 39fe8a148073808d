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
offline_steps: 0
online_steps: 20000
log_every: 250
eval:
  every: 5000
  videos: 1
