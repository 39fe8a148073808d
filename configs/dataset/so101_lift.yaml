defaults:
  - /import@_here_
  - _self_

path: null               # the bundled demonstrations
root: null               # the cache; by default ~/.cache/lerobot_rl
