# @package _global_
# Practice for the clone of so101_insert_clone in init_from=RUN. Add teleop=scripted for an operator.
defaults:
  - so101_improve
