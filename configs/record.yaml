defaults:
  - env: so101_lift
  - source: local
  - teleop: none
  - _self_

episodes: 20
policy: expert           # the teleoperator if there is one, else the env's scripted expert; or random
noise: 0.0               # makes the expert poorer: the standard deviation added to each action
misjudge: 0.0            # and that of its error about the cube's place, in metres, for a whole episode
checkpoint: null         # a trained policy instead; it brings its own env, and a teleoperator can take over from it
classifier: null         # a reward classifier's folder, to judge the episodes by
fps: null                # steps a second; by default a simulator runs flat out, or at 10 for a person
seed: 1000               # apart from evaluation's default, so that its starts stay unseen
device: auto
output_dir: null         # a new folder under runs/
