# @package _global_
# A harder goal env. Its large networks and batches want a GPU.
defaults:
  - fetch_reach

env:
  id: gymnasium_robotics:FetchPush-v4
agent:
  hidden: [512, 512, 512]
  tau: 0.05
  target_entropy: 0.0
batch_size: 2048
online_steps: 400000
warmup_steps: 10000
replay_ratio: 0.15
log_every: 250
eval:
  every: null
