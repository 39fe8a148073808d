defaults:
  - _self_

port: ???
path: workspace.json
overwrite: false
arm: so101               # or so100, koch
calibration: null        # an id in LeRobot's folders, or a JSON file; by default the only one there is
model: null              # an MJCF or URDF file; by default the SO-101
tool: tool               # the site or link in it that is controlled
baud_rate: 1000000
timeout: 0.02            # seconds to wait for a reply; it doubles in each of six attempts
