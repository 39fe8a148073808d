defaults:
  - /import@_here_
  - _self_

name: so101_lift         # the bundled demonstrations, unless there is a path or the env is another
path: null
root: null               # the cache; by default ~/.cache/lerobot_rl
