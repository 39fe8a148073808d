# @package _global_
sha256: null             # required for a URL
keys: null               # rename or drop the file's keys: keys.u=action keys.depth=null
cameras: null            # keep only these: cameras=[front,wrist]
episodes: null           # keep only these: episodes=[0,1]
drop: null               # leave these out: drop=[3]
partial: false           # load the episodes that a partial LeRobotDataset has
crop: null               # [top,left,height,width], or per camera: crop.front=[…]
resize: null             # [height,width], after the crop
image_max: null          # 1 or 255, if float images leave it open
ends: null               # terminated or truncated, for ends that the file does not explain
final_reward: null       # for the last step of each episode, if there are no rewards
