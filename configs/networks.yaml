hidden: [256, 256]
backbone: null           # for the cameras: true for microsoft/resnet-18, a Hub name or a folder; null is a small CNN
stages: null             # keep only the first stages of a ResNet: faster, and sharper for small images
freeze: true             # keep the backbone's weights, and its features in the buffer
shift: 4                 # pixels by which images are shifted at random, unless the backbone is frozen
