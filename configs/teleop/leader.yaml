name: leader
port: ???
arm: so101               # or so100, koch
calibration: null        # an id in LeRobot's folders, or a JSON file; by default the only one there is
timeout: 0.02            # seconds to wait for a reply; it doubles in each of six attempts
grace: 1.0               # seconds to wait for a verdict after the env has ended an episode
