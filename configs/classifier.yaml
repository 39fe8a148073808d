defaults:
  - import
  - _self_

false_positives: 0.01    # the share of failed episodes that may end as successes
frames: 3                # in a row that must look like success
doubt: 3                 # frames before a flagged success that count as neither
steps: 2000              # updates
backbone: microsoft/resnet-18  # a Hub name or a folder, or null for a small CNN. With the agent's, a frame is encoded once
stages: null
seed: 0
device: auto
output_dir: null         # a new folder under runs/
