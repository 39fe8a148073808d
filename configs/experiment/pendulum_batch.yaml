# @package _global_
# SAC from scratch on 64 envs, with updates between their steps.
defaults:
  - pendulum_sac

env:
  num_envs: 64
unfinished: true
online_steps: 51200
warmup_steps: 1280
replay_ratio: 0.125
eval:
  every: 2000
