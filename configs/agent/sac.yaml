defaults:
  - /networks@_here_
  - _self_

name: sac
lr: 3.0e-4
discount: 0.97
tau: 0.005
critics: 2
target_critics: 2        # the size of the random subset whose minimum is the target
layer_norm: true
actor_every: 2           # critic updates per actor update
n_step: 1
temperature: 0.01        # at first; it is learned
target_entropy: null     # by default minus half the number of actions
entropy_backup: false    # true suits dense rewards
imitation: 0.0           # how hard the actor is also pulled toward the dataset's and the takeovers' actions
discrete_gripper: false  # choose the last action from its lowest, middle and highest value
gripper_penalty: -0.02   # then, for each command but the middle one
