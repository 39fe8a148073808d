# @package _global_
# The main job, with a policy that plans four actions at a time.
agent:
  chunk: 4
