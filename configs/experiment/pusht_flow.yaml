# @package _global_
# Flow matching on Diffusion Policy's human demonstrations of PushT, from state. It needs the pusht extra.
defaults:
  - override /env: gym
  - override /agent: flow

env:
  id: gym_pusht:gym_pusht/PushT-v0
dataset:
  path: pusht_cchi_v7_replay.zarr
  keys: {img: null, keypoint: null, n_contacts: null}
agent:
  history: 2
  relative: true
  angles: [4]
batch_size: 128
offline_steps: 25000
log_every: 250
eval:
  videos: 1
