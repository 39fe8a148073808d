"""An arm for those who have none: virtual servos on a pseudo-terminal, with the SO-101's lift scene behind them."""

import contextlib
import json
import selectors
import socket
import threading
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.emulator.bus import Faults, VirtualBus
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import LeRobotRLError, RobotError, check_count
from lerobot_rl.robot import homing
from lerobot_rl.robot.calibration import write_calibration
from lerobot_rl.robot.emulator_client import EmulatorClient, is_private, socket_path
from lerobot_rl.robot.kinds import arm_kind
from lerobot_rl.robot.servos.bus import Bus
from lerobot_rl.robot.servos.feetech import FEETECH

_END_STOPS = [[-1.9, 1.9], [-1.7, 1.7], [-1.6, 1.6], [-1.6, 1.6], [-2.7, 2.7], [-0.175, 1.745]]  # without a scene


class Emulator(VirtualBus):
    """Runs in real time, in threads of this process, from when it is made until it is closed.

    Its servos start as they leave the factory, so it needs calibrating as a real arm does. An `EmulatorClient` reaches
    its cameras, moves the limp arm, puts the cube back, and says whether that has been lifted.

    Args:
        scene: Put the simulated SO-101, a cube and two cameras behind Feetech servos. Otherwise they turn freely.
        image_size: The side of the cameras' frames.
    """

    def __init__(
        self,
        arm: str = "so101",
        *,
        scene: bool = True,
        image_size: int = 64,
        faults: Faults | None = None,
        seed: int = 0,
    ) -> None:
        self._kind = arm_kind(arm)
        self._scene = None
        if scene and self._kind.protocol is FEETECH:
            choose_backend()
            from lerobot_rl.emulator.scene import LiveScene  # only now may MuJoCo be imported

            self._scene = LiveScene(check_count("image_size", image_size))
        super().__init__(arm, self._scene, faults=faults, seed=seed)
        self._address = socket_path(self.port)
        with durable.disk_errors(f"create {self._address}"):
            self._address.parent.mkdir(mode=0o700, exist_ok=True)
            if not is_private(self._address.parent):
                raise RobotError(f"{self._address.parent} must be a folder that only you can enter. Remove it.")
            self._address.unlink(missing_ok=True)  # of a killed emulator, since the port is ours
            self._listener = socket.create_server(str(self._address), family=socket.AF_UNIX)
        self._attendant = threading.Thread(target=self._attend, name="lerobot_rl-emulator-clients", daemon=True)
        self._attendant.start()

    def calibrate(self, path: durable.PathLike) -> str:
        """Do what `lerobot-rl calibrate` does, unattended. Returns the file's path, for `calibration=`."""
        client = EmulatorClient.at(self.port)
        assert client
        with contextlib.closing(client), Bus(self.port, self._kind.protocol, timeout=0.5) as bus:
            calibration = homing.measure(bus, self._kind, client.guide([np.zeros(6)]), client.sweep())
            homing.store(bus, self._kind, calibration)
        write_calibration(Path(path), calibration)
        return str(path)

    def close(self) -> None:
        if not self._closing.is_set():
            self._address.unlink(missing_ok=True)
            super().close()
            self._attendant.join()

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
            for key in selector.get_map().values():
                key.fileobj.close()  # type: ignore[union-attr]
        if self._scene:
            self._scene.close()

    def _converse(self, connection: socket.socket) -> bool:
        """Answer what has been asked. False once the other end has gone, or makes no sense."""
        try:
            lines = connection.recv(65536).splitlines()
            for line in lines:
                try:
                    answer = self._perform(**json.loads(line))
                except LeRobotRLError as error:
                    answer = {"error": str(error)}
                pixels = answer.pop("pixels", b"")
                connection.sendall(json.dumps(answer | {"size": len(pixels)}).encode() + b"\n" + pixels)
        except (OSError, ValueError, TypeError):
            return False
        return bool(lines)

    def _perform(self, request: str, angles: Any = None, camera: str = "", seed: int = 0) -> dict[str, Any]:
        scene = self._scene
        with self.lock:
            self.advance()
            if request == "limits":
                return {"limits": scene.limits.tolist() if scene else _END_STOPS}
            if request == "pose":
                if any(servo["torque"] for servo in self.servos.values()):
                    raise RobotError(f"The arm on {self.port} cannot be moved by hand while its torque is on.")
                self.mechanism.angles[:] = angles
                return {}
            if scene is None:
                if request == "frame":
                    raise RobotError(f"The emulator at {self.port} has no scene, and so no cameras.")
                return {}
            if request == "place_cube":
                scene.place_cube(seed)
            if request != "frame":
                return scene.report()
            moment = scene.moment()
        frame = scene.photograph(camera, moment)  # outside the lock, so that the servos go on answering
        return {"side": len(frame), "pixels": frame.tobytes()}
