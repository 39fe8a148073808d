id: xarm_push            # needs: pip install --no-deps gym-xarm==0.1.1
cameras: true            # observe an image; false gives the cube's and the goal's positions instead
image_size: 84
