defaults:
  - env: so101_lift
  - scoring
  - _self_

checkpoint: null         # a run's folder or one checkpoint; it brings its own env
