hidden: [256, 256]
backbone: null           # for the cameras: true for microsoft/resnet-18, a Hub name or a folder; null is a small CNN
freeze: true             # keep the backbone's weights, and its features in the buffer
shift: 4                 # pixels by which images are shifted at random, unless the backbone is frozen
