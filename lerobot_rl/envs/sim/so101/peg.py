"""A peg in the SO-101's hand, and a block with a hole: the scene of `so101_insert`, and of the emulator on request."""

import mujoco
import numpy as np

from lerobot_rl.envs.sim.so101.lift import SCENE

# In metres. The clearance is the same all round.
PEG_RADIUS, CLEARANCE = 0.008, 0.002
INSERTED_DEPTH = 0.012  # of the peg's tip below the hole's mouth
HOLE_PATCH = np.array([[0.16, -0.05], [0.23, 0.05]])

_PEG_LENGTH = 0.04
_PEG_TIP = (0.123, 0, 0)  # in the hand's frame: against the fixed finger, and 2.5 cm beyond its tip
_BLOCK_RADIUS, _BLOCK_HEIGHT, _FLOOR = 0.03, 0.025, 0.005
_BLOCK_MASS = 5.0  # kg, which the arm cannot push aside
_WALLS = 12
_CONTACT = {"solref": (0.01, 1), "solimp": (0.98, 0.995, 0.001, 0.5, 2), "friction": (0.3, 0.005, 0.0001)}

_COLOUR_CHANGE = 0.15  # of each channel, either way
_BRIGHTNESS, _LIGHT_TILT = (0.6, 1.3), 0.4
_CAMERA_SLIP = {"front": (0.01, np.radians(2)), "wrist": (0.001, np.radians(1))}  # along and about each axis


def peg_scene() -> mujoco.MjSpec:
    """The table, the arm and the cameras of `so101_lift`, with the peg and the block in place of the cube."""
    spec = mujoco.MjSpec.from_file(str(SCENE))
    spec.delete(spec.body("cube"))
    spec.add_material(name="peg", rgba=(0.85, 0.2, 0.2, 1), specular=0.1)
    spec.add_material(name="block", rgba=(0.3, 0.7, 0.35, 1), specular=0)

    hand, cylinder, box = spec.body("hand"), mujoco.mjtGeom.mjGEOM_CYLINDER, mujoco.mjtGeom.mjGEOM_BOX
    ends = (*np.subtract(_PEG_TIP, (_PEG_LENGTH, 0, 0)), *_PEG_TIP)
    hand.add_geom(name="peg", type=cylinder, fromto=ends, size=(PEG_RADIUS, 0, 0), material="peg", **_CONTACT)
    hand.add_site(name="peg_tip", pos=_PEG_TIP, group=3)
    spec.add_pair(geomname1="peg", geomname2="moving_finger", condim=1, solref=_CONTACT["solref"])

    block = spec.worldbody.add_body(name="block", pos=(*HOLE_PATCH.mean(0), 0))
    block.add_freejoint(name="block")
    block.add_site(name="hole", pos=(0, 0, _BLOCK_HEIGHT), group=3)
    floor = {"size": (_BLOCK_RADIUS, _FLOOR / 2, 0), "pos": (0, 0, _FLOOR / 2), "rgba": (0.05, 0.05, 0.05, 1)}
    block.add_geom(type=cylinder, mass=_BLOCK_MASS, **floor, **_CONTACT)
    hole_radius = PEG_RADIUS + CLEARANCE
    thickness, middle = _BLOCK_RADIUS - hole_radius, (_BLOCK_RADIUS + hole_radius) / 2
    size = thickness / 2, _BLOCK_RADIUS * np.tan(np.pi / _WALLS), (_BLOCK_HEIGHT - _FLOOR) / 2
    for angle in np.linspace(0, 2 * np.pi, _WALLS, endpoint=False):
        centre = middle * np.cos(angle), middle * np.sin(angle), (_BLOCK_HEIGHT + _FLOOR) / 2
        block.add_geom(type=box, size=size, pos=centre, euler=(0, 0, angle), material="block", contype=0, **_CONTACT)
    return spec


class PegAndHole:
    """Sets up and judges a model that was compiled from `peg_scene`."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._model, self._data = model, data
        varied = ("mat_rgba", "light_diffuse", "light_dir", "cam_pos", "cam_quat")
        self._usual = {name: getattr(model, name).copy() for name in varied}

    def arrange(self, random: np.random.Generator) -> None:
        """Put the block somewhere, and change the colours, the light and the cameras' poses."""
        model, block = self._model, self._data.joint("block")
        block.qpos[:], block.qvel[:] = (*random.uniform(*HOLE_PATCH), 0, 1, 0, 0, 0), 0
        for name, usual in self._usual.items():
            getattr(model, name)[:] = usual
        for name in ("table", "mat", "peg", "block"):
            colour = model.material(name).rgba[:3]
            colour[:] = (colour + random.uniform(-_COLOUR_CHANGE, _COLOUR_CHANGE, 3)).clip(0, 1)
        model.light_diffuse[:] *= random.uniform(*_BRIGHTNESS)
        model.light_dir[0, :2] += random.uniform(-_LIGHT_TILT, _LIGHT_TILT, 2)
        model.light_dir[0] /= np.linalg.norm(model.light_dir[0])
        for name, (shift, turn) in _CAMERA_SLIP.items():
            camera = model.camera(name)
            camera.pos[:] += random.uniform(-shift, shift, 3)
            mujoco.mju_quatIntegrate(camera.quat, random.uniform(-turn, turn, 3), 1)

    def positions(self) -> dict[str, np.ndarray]:
        """Of the middle of the hole's mouth and of the peg's tip, as of the last `mj_forward`."""
        sites = {"hole_position": "hole", "peg_position": "peg_tip"}
        return {name: self._data.site(site).xpos.astype(np.float32) for name, site in sites.items()}

    def is_inserted(self) -> bool:
        offset = self._data.site("peg_tip").xpos - self._data.site("hole").xpos
        return bool(offset[2] <= -INSERTED_DEPTH and np.hypot(*offset[:2]) < PEG_RADIUS)
