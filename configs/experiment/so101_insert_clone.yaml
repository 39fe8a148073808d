# @package _global_
# A clone of twenty scripted insertions, from two cameras. so101_insert_improve goes on from it.
defaults:
  - override /env: so101_insert
  - override /dataset: scripted

env:
  cameras: true
dataset:
  count: 20
  noise: 0.2
agent:
  keypoints: 16
  hidden: [128, 128]
  shift: 1  # a pixel is about 3 mm, which is more than the clearance
  recolour: 0.35
  state_noise: 0.5
batch_size: 32
offline_steps: 3000
eval:
  videos: 1
