id: robot                # a real arm, or the emulator; docs/robot.md has more
port: null               # `lerobot-rl scan` lists them
arm: so101               # or so100, koch
calibration: null        # an id in LeRobot's folders, or a JSON file; by default the only one there is
cameras:                 # a device, a video file, or emulator; +env.cameras.NAME=… adds another
  front: null
  wrist: null
crop: null               # per camera, [top,left,height,width]: env.crop.front=[0,80,480,480]
image_size: 64
control: tool            # as in so101_lift; or joints
model: null              # an MJCF or URDF file; by default the SO-101
tool: tool               # the site or link in it that is controlled
workspace: null          # a file from `lerobot-rl workspace`, or [[x,y,z],[x,y,z]]; by default that of so101_lift
home: null               # six angles; by default high in the middle of the workspace
fps: 10.0
max_steps: 100
max_speed: 1.5           # radians a second
reset_speed: 0.8
reset_pause: 3.0         # seconds at home in which to put the scene back
max_temperature: 65.0    # °C
max_frame_age: 0.5       # seconds
hold: false              # keep the torque on after an orderly end
baud_rate: 1000000
timeout: 0.02            # seconds to wait for a reply; it doubles in each of six attempts
emulator_reward: true    # let the emulator reward and end a lift
