defaults:
  - import
  - _self_

format: null             # buffer, xarm or lerobot; by default xarm for a .pkl name, else buffer
fps: null                # needed for lerobot if the source has none
task: ""                 # the LeRobotDataset's task description
video: true              # false stores a LeRobotDataset's frames losslessly, as PNG
