# @package _global_
# A harder goal env, which takes about an hour on one core.
defaults:
  - fetch_reach

env:
  id: gymnasium_robotics:FetchPush-v4
agent:
  tau: 0.05
  target_entropy: 0.0
online_steps: 405000
warmup_steps: 5000
replay_ratio: 0.35
log_every: 1000
eval:
  every: 7000
