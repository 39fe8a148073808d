# @package _global_
# Twenty minutes of practice for the clone in init_from=RUN, in its env and with its demonstrations.
defaults:
  - override /agent: residual

offline_steps: 0
online_steps: 12000
log_every: 500
eval:
  every: 3000
  videos: 1
