# @package _global_
# IQL on a mediocre dataset, which a scripted operator with a poor eye and a shaky hand records; then online.
defaults:
  - override /agent: iql
  - override /dataset: scripted

dataset:
  count: 100
  noise: 0.2
  misjudge: 0.018
agent:
  hidden: [128, 128]
  lr: 1.0e-3
  discount: 0.95
  tau: 0.02
  expectile: 0.8
  beta: 30.0
offline_steps: 5000
online_steps: 5000
log_every: 250
eval:
  every: 2500
  videos: 1
