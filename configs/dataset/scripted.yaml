defaults:
  - so101_lift
  - _self_

name: scripted           # recorded by the env's scripted expert into the run's folder, unless there is a path
count: 20                # episodes
seed: 1000               # apart from evaluation's default, so that its starts stay unseen
noise: 0.0               # makes the expert poorer: the standard deviation added to each action
misjudge: 0.0            # and that of its error about the cube's place, in metres, for a whole episode
