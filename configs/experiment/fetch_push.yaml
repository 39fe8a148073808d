# @package _global_
# A harder goal env, at a length that a CPU can afford.
defaults:
  - fetch_reach

env:
  id: gymnasium_robotics:FetchPush-v4
agent:
  tau: 0.05
  target_entropy: 0.0
online_steps: 125000
warmup_steps: 5000
replay_ratio: 0.35
log_every: 1000
eval:
  every: 7000
