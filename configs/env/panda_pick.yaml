id: panda_pick           # needs the panda extra
cameras: false           # observe the front and wrist cameras instead of the cube's position
image_size: 128
random_cube: true        # false starts it under the hand every time
shadows: false           # true looks like gym-hil's own frames, and is slower
