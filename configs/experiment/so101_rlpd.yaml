# @package _global_
# SAC from state and a sparse reward, with 20 of the bundled demonstrations as half of each batch.
defaults:
  - override /agent: sac

dataset:
  count: 20
agent:
  n_step: 3
offline_steps: 0
online_steps: 8000
log_every: 250
eval:
  every: 1000
  videos: 1
