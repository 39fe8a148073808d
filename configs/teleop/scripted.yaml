name: scripted           # the env's scripted expert, for so101_lift, panda_pick and the emulator
stray: 0.03              # metres that the policy may lose before a takeover
patience: 8              # steps that it may go without progress
steps: 5                 # the length of an episode's first takeover; the second is twice that, and so on
