# @package _global_
# Practice from a sparse reward for the clone in init_from=RUN, with one setting for every task of Meta-World.
defaults:
  - so101_improve

agent:
  actor_after: 2000
online_steps: 50000
replay_ratio: 1
eval:
  every: 10000
