# @package _global_
# Practice from a sparse reward for the clone in init_from=RUN, in any task of Meta-World.
defaults:
  - so101_improve

online_steps: 50000
eval:
  every: 10000
