# @package _global_
# A larger flow policy for a GPU, for any dataset.path with cameras.
defaults:
  - override /env: none
  - override /agent: flow

agent:
  hidden: [1024, 1024, 1024, 1024]
  keypoints: 64
  history: 2
  draws: 4
  lr: 5e-4
batch_size: 128
offline_steps: 30000
log_every: 250
