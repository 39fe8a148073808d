"""An arm for those who have none: virtual servos on a pseudo-terminal, with a scene of the SO-101 behind them."""

import contextlib
import json
import selectors
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.emulator.bus import Faults, VirtualBus
from lerobot_rl.emulator.shafts import Mechanism
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import ConfigError, LeRobotRLError, RobotError, check_number
from lerobot_rl.media.resize import check_size
from lerobot_rl.robots import homing
from lerobot_rl.robots.calibration import SHUT, write_calibration
from lerobot_rl.robots.emulator_client import EmulatorClient, is_private, socket_path
from lerobot_rl.robots.servos.bus import Bus

CAMERA_LATENCY, CAMERA_NOISE = 0.06, 2.0  # seconds, and levels of 255. Both are guesses.

_TRAVEL = {"shoulder_pan": 1.9, "shoulder_lift": 1.7, "wrist_roll": 2.95}  # radians each way, without a scene
_FALLEN = 0.5  # radians between the shoulder and its rest
_OTHER_TRAVEL, _WIDE_OPEN = 1.6, 1.745


class Emulator(VirtualBus):
    """Runs in threads of this process, from when it is made until it is closed. It takes the options of `VirtualBus`.

    It needs calibrating, as a real arm does. An `EmulatorClient` reaches its cameras, moves the limp arm, puts the cube
    back, and says whether that has been lifted.

    Args:
        scene: Put the simulated SO-101, a cube and two cameras behind an SO arm's servos. Otherwise they turn freely.
            "insert" has the peg and the hole of `so101_insert` in place of the cube.
        image_size: The side of the cameras' frames, or their height and width.
    """

    def __init__(
        self,
        arm: str = "so101",
        *,
        scene: bool | str = True,
        image_size: int | Sequence[int] = 64,
        camera_latency: float = CAMERA_LATENCY,
        camera_noise: float = CAMERA_NOISE,
        faults: Faults | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if scene not in (True, False, "lift", "insert"):
            raise ConfigError(f"scene must be lift, insert, true (which is lift) or false; not {scene!r}.")
        self._wants_scene = scene
        self._optics = (
            check_size(image_size, "image_size"),
            check_number("camera_latency", camera_latency, least=0, most=5),
            check_number("camera_noise", camera_noise, least=0, most=255),
            seed,
        )
        self._scene: Any = None
        self._webcams: Any = None
        self._hand: socket.socket | None = None  # the client that holds the arm
        super().__init__(arm, faults=faults, seed=seed, **options)
        self._address = socket_path(self.port)
        with durable.disk_errors(f"create {self._address}"):
            self._address.parent.mkdir(mode=0o700, exist_ok=True)
            if not is_private(self._address.parent):
                raise RobotError(f"{self._address.parent} must be a folder that only you can enter. Remove it.")
            self._address.unlink(missing_ok=True)  # of a killed emulator, since the port is ours
            self._listener = socket.create_server(str(self._address), family=socket.AF_UNIX)
        self._operator = threading.Thread(target=self._attend, name="lerobot_rl-emulator-clients", daemon=True)
        self._operator.start()

    def calibrate(self, path: durable.PathLike) -> str:
        """Do what `lerobot-rl calibrate` does, unattended. Returns the file's path, for `calibration=`."""
        client = EmulatorClient.at(self.port)
        assert client
        with contextlib.closing(client), Bus(self.port, self.kind.protocol, timeout=0.5) as bus:
            calibration = homing.measure(bus, self.kind, client.guide([np.zeros(len(self.servos))]), client.sweep())
            homing.store(bus, self.kind, calibration)
            client.lay_down()
        write_calibration(Path(path), calibration)
        return str(path)

    def close(self) -> None:
        if not self._closing.is_set():
            self._address.unlink(missing_ok=True)
            super().close()
            self._operator.join()

    def _make_mechanism(self) -> Mechanism:
        if not (self._wants_scene and self.kind.fits_so101):
            return super()._make_mechanism()
        choose_backend()
        from lerobot_rl.emulator.scene import InsertScene, LiftScene  # only now may MuJoCo be imported
        from lerobot_rl.emulator.webcams import Webcams

        size, latency, noise, seed = self._optics
        kind = InsertScene if self._wants_scene == "insert" else LiftScene
        self._scene = kind(list(self.servos.values()), self.ideal)
        if rest := self._resting_pose():
            self._scene.pose(np.array(rest))
        if self.ideal:
            latency = noise = 0
        self._webcams = Webcams(self._scene, size, latency, noise, seed)
        return self._scene

    def _tick(self, seconds: float) -> None:
        super()._tick(seconds)
        if self._webcams:
            self._webcams.note(self.time)

    def _attend(self) -> None:
        """One thread serves every client, because OpenGL belongs to one."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._closing.is_set():
                for key, _ in selector.select(0.1):
                    connection: Any = key.fileobj
                    if connection is self._listener:
                        selector.register(connection.accept()[0], selectors.EVENT_READ)
                    elif not self._converse(connection):
                        selector.unregister(connection)
                        connection.close()
                        if connection is self._hand and self._scene:
                            self._scene.held = False
            for key in selector.get_map().values():
                key.fileobj.close()  # type: ignore[union-attr]
        if self._webcams:
            self._webcams.close()

    def _converse(self, connection: socket.socket) -> bool:
        """Answer what has been asked. False once the other end has gone, or makes no sense."""
        try:
            lines = connection.recv(65536).splitlines()
            for line in lines:
                try:
                    answer = self._perform(connection, **json.loads(line))
                except LeRobotRLError as error:
                    answer = {"error": str(error)}
                pixels = answer.pop("pixels", b"")
                connection.sendall(json.dumps(answer | {"size": len(pixels)}).encode() + b"\n" + pixels)
        except (OSError, ValueError, TypeError):
            return False
        return bool(lines)

    def _perform(self, client: socket.socket, request: str, **given: Any) -> dict[str, Any]:
        if request == "frame":
            return self._frame(**given)
        with self.lock:
            self.advance()
            match request:
                case "clock":
                    if self.lockstep:
                        self.run(check_number("seconds", given.get("seconds", 0), least=0))
                    return {"lockstep": self.lockstep, "seconds": self.time}
                case "limits":
                    return {"limits": self._end_stops(), "rest": self._resting_pose()}
                case "pose":
                    self._pose(client, **given)
                case "pick_up":
                    self._pick_up()
                case "connect":
                    self.connect_only(**given)
                case "place_cube" if self._scene:
                    self._scene.arrange(**given)
            return self._scene.report() if self._scene else {}

    def _end_stops(self) -> list[list[float]]:
        if self._scene:
            return self._scene.limits.tolist()
        travel = [_TRAVEL.get(joint, _OTHER_TRAVEL) for joint in self.kind.joints[:-1]]
        return [*([-each, each] for each in travel), [SHUT, _WIDE_OPEN]]

    def _resting_pose(self) -> list[float] | None:
        """None if the arm stays wherever it is left."""
        if self.ideal or not self._scene:
            return None
        return [(self.kind.rest or {}).get(joint, 0.0) for joint in self.kind.joints]

    def _pose(self, client: socket.socket, angles: list[float]) -> None:
        if any(servo["torque"] for servo in self.servos.values()):
            raise RobotError(f"The arm on {self.port} cannot be moved by hand while its torque is on.")
        if self._scene:
            self._scene.pose(np.array(angles))
            self._scene.held, self._hand = True, client
        else:
            self.mechanism.angles[:] = angles

    def _pick_up(self) -> None:
        """Fold an arm that has fallen, as a person would. From where it lies, the way home may be through the table."""
        rest, limp = self._resting_pose(), not any(servo["torque"] for servo in self.servos.values())
        if rest and limp and not self._scene.held and abs(self._scene.angles[1] - rest[1]) > _FALLEN:
            self._scene.pose(np.array(rest))

    def _frame(self, camera: str) -> dict[str, Any]:
        if self._webcams is None:
            raise RobotError(f"The emulator at {self.port} has no scene, and so no cameras.")
        with self.lock:
            self.advance()
            moment = self._webcams.moment()
        frame = self._webcams.photograph(camera, moment)  # outside the lock, so that the servos go on answering
        return {"height": frame.shape[0], "width": frame.shape[1], "pixels": frame.tobytes()}
