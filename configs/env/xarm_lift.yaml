id: xarm_lift            # needs: pip install --no-deps gym-xarm==0.1.1
cameras: true            # observe an image, as xarm_lift_medium does; false gives the cube's position instead
image_size: 84
