id: so101_lift
cameras: false           # observe the front and wrist cameras instead of the cube's position
image_size: 64
