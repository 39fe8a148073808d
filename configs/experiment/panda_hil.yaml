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
online_steps: 8000
fps: 40
log_every: 250
eval:
  every: 2000
  videos: 1
