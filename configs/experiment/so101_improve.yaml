# @package _global_
# Twenty minutes of practice for the clone in init_from=RUN, in its env and with its demonstrations.
defaults:
  - override /agent: residual

batch_size: 128
offline_steps: 0
online_steps: 12000
replay_ratio: 2
log_every: 500
eval:
  every: 3000
  videos: 1
