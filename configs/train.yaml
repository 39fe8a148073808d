defaults:
  - dataset: so101_lift
  - env: so101_lift
  - agent: bc
  - source: local
  - teleop: none
  - scoring
  - link
  - _self_
  - experiment: null

offline_steps: 5000      # updates on the dataset alone, if there is one
online_steps: 0          # env steps to collect afterwards
warmup_steps: 0          # how many of those are random, and earn no updates
replay_ratio: 1.0        # updates for each of the others
prior_share: 0.5         # of each online batch, from the dataset
capacity: 1000000        # steps in replay/
fps: null                # steps a second while collecting; by default a simulator runs flat out, or at 10 for a person
batch_size: 256
log_every: 50            # updates per row of metrics.csv
checkpoint_every: 5000   # updates
eval:
  every: null            # updates between evaluations; by default there is one, at the end
logger: null             # tensorboard or wandb
compile: false           # torch.compile the losses
resume: false            # continue the run in output_dir
config_dir: null         # a folder of your own experiments; experiment= also takes a .yaml file
