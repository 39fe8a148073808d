defaults:
  - env: so101_lift
  - source: local
  - scoring
  - _self_

checkpoint: null         # a run's folder or one checkpoint; it brings its own env
