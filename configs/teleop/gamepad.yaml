name: gamepad
device: /dev/input/js0
speed: 1.0               # of the largest move
grace: 1.0               # seconds to wait for a verdict after the env has ended an episode
