# @package _global_
# TD-MPC2 from scratch, with a model and a planner small enough for a CPU.
defaults:
  - override /agent: tdmpc2
  - override /dataset: none
  - override /env: gym

env:
  id: Pendulum-v1
agent:
  hidden: [64, 64]
  lr: 1.0e-3
  critics: 2
  latent: 32
  samples: 64
  iterations: 2
batch_size: 128
warmup_steps: 600
online_steps: 2600
log_every: 200
eval:
  every: 500
  videos: 1
