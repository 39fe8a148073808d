"""Forward and inverse kinematics of an arm's tool point, from its MJCF or URDF model."""

from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from lerobot_rl.errors import ConfigError

SO101_MODEL = Path(__file__).with_name("so101.xml")

# Metres of position that one radian of orientation is worth. It is small so that position wins where an arm cannot
# have both, which with five joints is most of the time.
_ORIENTATION_WEIGHT = 0.003
_MIN_DAMPING = 1e-7
_SETTLED = 5e-4  # radians, a third of a servo's tick; the error left after so small a step is far smaller still
_MAX_ITERATIONS = 100


class Kinematics:
    """Converts between joint positions and the pose of the site or link named `tool`, in the model's world frame.

    Only the joints that carry the site count, so the SO-101 has five and its gripper is not among them. Results depend
    on the arguments alone, but an instance has scratch memory: give each thread its own.

    Attributes:
        joint_names: The N joints, from the base to the tool.
        limits: `[N, 2]`, each joint's lowest and highest position in radians; infinite where it has none.
    """

    def __init__(self, path: str | Path = SO101_MODEL, tool: str = "tool") -> None:
        model = _load(Path(path).expanduser(), tool)
        self._site = model.site(tool).id
        joints = _joints_that_carry(model, model.site_bodyid[self._site])
        single_axis = [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)]
        if not joints or not np.isin(model.jnt_type[joints], single_axis).all():
            raise ConfigError(f"{path}: the '{tool}' site must hang from the world by hinge or slide joints only.")

        self.joint_names = tuple(model.joint(joint).name for joint in joints)
        self.limits = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf])
        self._model = model
        self._data = mujoco.MjData(model)
        self._positions = model.jnt_qposadr[joints]
        self._columns = model.jnt_dofadr[joints]

    def forward(self, joints: ArrayLike) -> np.ndarray:
        """The tool point, `[3]` in metres, for `[N]` joint positions."""
        self._place(_vector("joints", joints, len(self.joint_names)))
        return self._data.site_xpos[self._site].copy()

    def orientation(self, joints: ArrayLike) -> np.ndarray:
        """The tool's quaternion (w, x, y, z) for `[N]` joint positions."""
        self._place(_vector("joints", joints, len(self.joint_names)))
        quaternion = np.empty(4)
        mujoco.mju_mat2Quat(quaternion, self._data.site_xmat[self._site])
        return quaternion

    def inverse(self, position: ArrayLike, start: ArrayLike, orientation: ArrayLike | None = None) -> np.ndarray:
        """`[N]` joint positions, always within the limits, that put the tool point at `position`.

        The search is local: it gives the solution that `start` leads to, which keeps a moving arm from flipping its
        elbow. For a point out of reach it gives the closest pose it finds; `forward` tells how close that is.

        Args:
            position: `[3]`, in metres.
            start: `[N]` joint positions to search from, usually the present ones.
            orientation: A quaternion (w, x, y, z) for the site, matched as far as `position` allows.
        """
        position = _vector("position", position, 3)
        if orientation is not None:
            orientation = _vector("orientation", orientation, 4)
        low, high = self.limits.T
        joints = _vector("start", start, len(self.joint_names)).clip(low, high)
        for _ in range(_MAX_ITERATIONS):
            error, jacobian = self._linearise(joints, position, orientation)
            step = _damped_step(error, jacobian)
            # A joint that presses on its limit drops out, or the others would count on a motion that never comes.
            while (blocked := (step > 0) & (joints >= high) | (step < 0) & (joints <= low)).any():
                jacobian[:, blocked] = 0
                step = _damped_step(error, jacobian)
            joints = (joints + step).clip(low, high)
            if step @ step < _SETTLED**2:
                break
        return joints

    def _place(self, joints: np.ndarray) -> None:
        self._data.qpos[self._positions] = joints
        mujoco.mj_kinematics(self._model, self._data)

    def _linearise(
        self, joints: np.ndarray, position: np.ndarray, orientation: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weighted error `[6]` of the tool's pose at `joints`, and how each joint moves that pose, `[6, N]`."""
        model, data = self._model, self._data
        self._place(joints)
        mujoco.mj_comPos(model, data)
        error, jacobian = np.zeros(6), np.zeros((6, model.nv))
        error[:3] = position - data.site_xpos[self._site]
        mujoco.mj_jacSite(model, data, jacobian[:3], None if orientation is None else jacobian[3:], self._site)
        if orientation is not None:
            rotation, present = data.site_xmat[self._site], np.empty(4)
            mujoco.mju_mat2Quat(present, rotation)
            mujoco.mju_subQuat(error[3:], orientation, present)
            error[3:] = _ORIENTATION_WEIGHT * (rotation.reshape(3, 3) @ error[3:])  # from the site's frame
            jacobian[3:] *= _ORIENTATION_WEIGHT
        return error, jacobian[:, self._columns]


def _load(path: Path, tool: str) -> mujoco.MjModel:
    """The model, with a site named `tool`. A URDF has no sites, so there the origin of that link becomes one."""
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        if spec.site(tool) is None:
            if spec.body(tool) is None:
                raise ConfigError(
                    f"{path} has no site named '{tool}', and no such link: add one at the point that the arm should "
                    "control, or set `tool` to the name of one."
                )
            spec.body(tool).add_site(name=tool)
        if path.suffix.lower() == ".urdf":  # only its joints matter, and its meshes are seldom where it says
            for shape in [*spec.geoms, *spec.meshes]:
                spec.delete(shape)
            spec.compiler.fusestatic = False
            spec.compiler.boundmass = spec.compiler.boundinertia = 1e-6
        return spec.compile()
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{path} is not a model that MuJoCo can load: {error}") from error


def _damped_step(error: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Least squares, with damping that grows with the error to keep steps short near singularities and out of reach."""
    normal = jacobian.T @ jacobian
    normal.flat[:: len(normal) + 1] += error @ error + _MIN_DAMPING
    return np.linalg.solve(normal, error @ jacobian)


def _joints_that_carry(model: mujoco.MjModel, body: int) -> list[int]:
    bodies = set()
    while body:
        bodies.add(body)
        body = model.body_parentid[body]
    return [joint for joint in range(model.njnt) if model.jnt_bodyid[joint] in bodies]


def _vector(name: str, value: ArrayLike, size: int) -> np.ndarray:
    vector = np.ascontiguousarray(value, dtype=np.float64)
    if vector.shape != (size,) or not np.isfinite(vector).all():
        raise ConfigError(f"'{name}' must be {size} finite numbers, not {vector.tolist()}.")
    return vector
