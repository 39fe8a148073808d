# @package _global_
# Twenty minutes of practice, with no operator, for the clone in init_from=RUN. The data is that of so101_clone.
defaults:
  - override /agent: residual
  - override /dataset: scripted

env:
  cameras: true
dataset:
  count: 6
  noise: 0.2
  misjudge: 0.012
batch_size: 128
offline_steps: 0
online_steps: 12000
replay_ratio: 2
log_every: 500
eval:
  every: 8000
  videos: 1
