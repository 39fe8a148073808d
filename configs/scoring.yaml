# @package _global_
seed: 0
device: auto             # or cpu, cuda, cuda:1
output_dir: null         # a new folder under runs/
classifier: null         # a reward classifier's folder; in training, a simulator's evaluations keep its own reward
eval:
  episodes: 50
  videos: 3              # of the first episodes
  max_steps: null        # cut episodes short of the env's own limit
  num_envs: 1
  parallel: false        # run those envs in processes of their own
