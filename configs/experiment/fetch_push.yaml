# @package _global_
# A starting point for a harder goal env, not yet trained to its end. Its large batches want a GPU.
defaults:
  - fetch_reach

env:
  id: gymnasium_robotics:FetchPush-v4
agent:
  hidden: [256, 256, 256]
  tau: 0.02
batch_size: 2048
online_steps: 400000
warmup_steps: 5000
replay_ratio: 0.1
eval:
  every: 4000
