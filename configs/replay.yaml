defaults:
  - env: robot
  - _self_

episode: 0
