# @package _global_
# A clone of five demonstrations by Meta-World's script, from state. Choose the task with env.name.
defaults:
  - override /env: metaworld
  - override /dataset: scripted

dataset:
  count: 5
agent:
  state_noise: 0.1
batch_size: 128
offline_steps: 1500
eval:
  videos: 1
