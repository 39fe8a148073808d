# @package _global_
# SAC from scratch on a sparse reward, with hindsight goals. Needs the `fetch` extra.
defaults:
  - override /agent: sac
  - override /dataset: none
  - override /env: gym

env:
  id: gymnasium_robotics:FetchReach-v4
agent:
  lr: 1.0e-3
  discount: 0.95
hindsight:
  share: 0.8
online_steps: 6000
warmup_steps: 1000
normalise_by_warmup: true
log_every: 200
eval:
  every: 1000
  videos: 1
