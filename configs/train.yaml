defaults:
  - dataset: so101_lift
  - env: so101_lift
  - agent: bc
  - scoring
  - _self_
  - experiment: null

offline_steps: 5000      # gradient updates
batch_size: 256
log_every: 50            # updates per row of metrics.csv
checkpoint_every: 5000
# dataset.path=FILE      your own data; dataset.cameras and the like are the import options that `inspect --help` lists
# agent.chunk=4          also agent.lr, agent.hidden and agent.shift
# env.cameras=true       for so101_lift; any Gymnasium id is env=gym env.id=NAME
