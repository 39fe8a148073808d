defaults:
  - /networks@_here_
  - _self_

name: tdmpc2
lr: 3.0e-4
discount: 0.97
tau: 0.01
critics: 5
latent: 64
horizon: 3               # of the windows, and of the plans
samples: 256             # plans in each of the planner's
iterations: 4
alpha: 0.6               # of the priorities
beta: 0.4
