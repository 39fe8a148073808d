defaults:
  - _self_

port: ???
arm: so101               # or so100, koch
leader: false
calibration: null        # an id in LeRobot's folders, or a JSON file; by default "default"
overwrite: false
restore: false           # write an existing calibration to the servos, in place of measuring one
baud_rate: 1000000
timeout: 0.02            # seconds to wait for a reply; it doubles in each of six attempts
