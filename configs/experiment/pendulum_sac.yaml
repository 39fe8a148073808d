# @package _global_
# Plain SAC from scratch, with the settings that Stable-Baselines3 recommends for this env.
defaults:
  - override /agent: sac
  - override /dataset: none
  - override /env: gym

env:
  id: Pendulum-v1
agent:
  lr: 1.0e-3
  discount: 0.99
  layer_norm: false
  actor_every: 1
  temperature: 1.0
  target_entropy: -1.0
  entropy_backup: true
online_steps: 6000
log_every: 200
eval:
  every: 1000
  videos: 1
