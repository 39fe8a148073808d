# @package _global_
# A clone of six poor scripted demonstrations, from two cameras. so101_improve goes on from it.
defaults:
  - override /dataset: scripted

env:
  cameras: true
dataset:
  count: 6
  noise: 0.2
  misjudge: 0.012
agent:
  keypoints: 16
  hidden: [128, 128]
batch_size: 32
offline_steps: 1500
eval:
  videos: 1
