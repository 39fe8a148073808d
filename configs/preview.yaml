defaults:
  - /env/robot@env
  - _self_

path: preview.png
