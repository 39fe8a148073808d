# @package _global_
# HIL-SERL on a real arm with cameras. It needs env.port, the cameras, dataset.path, a teleop and a classifier.
defaults:
  - override /agent: sac
  - override /env: robot

agent:
  backbone: microsoft/resnet-18
  stages: 2
  hidden: [128, 128]
  lr: 5.0e-4
  n_step: 3
  imitation: 1.0
batch_size: 128
offline_steps: 1000      # so that the arm's first moves are not random
online_steps: 2000
replay_ratio: 2.0
checkpoint_every: 1000
log_every: 100
