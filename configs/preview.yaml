defaults:
  - /env/robot@env
  - _self_

path: preview.png
env:
  port: null             # only for the emulator's cameras
# env.cameras.NAME, env.crop.NAME and env.image_size are as for env=robot
