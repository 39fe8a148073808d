# @package _global_
# Behaviour cloning on the dataset of so101_iql, to compare with.
defaults:
  - override /dataset: scripted

dataset:
  count: 100
  noise: 0.2
  misjudge: 0.018
eval:
  every: 2500
  videos: 1
