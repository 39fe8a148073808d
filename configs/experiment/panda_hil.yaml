# @package _global_
# HIL-SERL on gym-hil's Panda pick task, with a random cube, 20 demonstrations and a scripted operator.
defaults:
  - override /agent: sac
  - override /dataset: scripted
  - override /env: panda_pick
  - override /teleop: scripted

agent:
  n_step: 3
  imitation: 0.2
offline_steps: 0
online_steps: 6000
fps: 30
log_every: 250
eval:
  every: 1500
  videos: 1
