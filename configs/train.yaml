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
# dataset.path=FILE trains on your own data; dataset.* takes every option of `lerobot-rl convert --help`'s import.
# agent.chunk, agent.lr, agent.hidden and agent.shift set up behaviour cloning.
