defaults:
  - /networks@_here_
  - _self_

name: iql
lr: 3.0e-4
discount: 0.97
tau: 0.005
critics: 2
n_step: 1
expectile: 0.7
beta: 3.0                # actions are weighted by exp(beta × advantage), so small rewards need a large one
