defaults:
  - /import@_here_
  - _self_

name: so101_lift         # the bundled demonstrations, unless there is a path or the env is another
count: 100               # how many of those
path: null               # a file, folder, glob, URL or Hub id
relabel: null            # a reward classifier's folder, whose rewards then replace the recorded ones
root: null               # the cache; by default ~/.cache/lerobot_rl
