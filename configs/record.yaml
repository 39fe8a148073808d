defaults:
  - env: so101_lift
  - _self_

episodes: 20
policy: expert           # the env's scripted expert, or random
noise: 0.0               # makes the expert poorer: the standard deviation added to each action
misjudge: 0.0            # and that of its error about the cube's place, in metres, for a whole episode
checkpoint: null         # a trained policy instead; it brings its own env
seed: 1000               # apart from evaluation's default, so that its starts stay unseen
device: auto
output_dir: null         # a new folder under runs/
