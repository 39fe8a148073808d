defaults:
  - /networks@_here_
  - _self_

name: bc
lr: 1.0e-3
chunk: 1                 # actions that are predicted at once, and played before the next prediction
decay_steps: ${offline_steps}
