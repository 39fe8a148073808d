name: bc
hidden: [256, 256]
chunk: 1                 # actions that are predicted at once, and played before the next prediction
lr: 1.0e-3
decay_steps: ${offline_steps}
shift: 4                 # pixels by which images are shifted at random
