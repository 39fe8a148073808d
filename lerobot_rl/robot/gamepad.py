"""A gamepad through SDL, which knows where each model has its sticks and buttons, and needs no display."""

import ctypes
import os
import sys
import warnings
from pathlib import Path

import numpy as np

from lerobot_rl.errors import RobotError
from lerobot_rl.robot.inputs import FIRST_PAD, Intent, Verdict

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using SDL2 binaries")
    import sdl2

_DEAD_ZONE, _PULLED = 0.15, 0.6
_STICKS = ("lefty", "leftx", "righty")  # for x, y and z; each reads negative toward ahead, left and up
_TRIGGERS = {"righttrigger": True, "lefttrigger": False}
_VERDICTS = {"y": Verdict.SUCCESS, "a": Verdict.FAILURE, "x": Verdict.RERECORD, "start": Verdict.STOP}
_HINTS = {
    b"SDL_NO_SIGNAL_HANDLERS": b"1",
    b"SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS": b"1",
    b"SDL_GAMECONTROLLER_USE_BUTTON_LABELS": b"0",  # buttons go by their place, whatever is printed on them
    b"SDL_JOYSTICK_HIDAPI": b"0" if sys.platform == "linux" else b"1",  # there, so that each pad has its device file
}


class Gamepad:
    """`device` is a file in /dev/input, or SDL's number for the pad. Buttons are named as on an Xbox pad."""

    help = (
        "Gamepad: hold RB to take over; left stick moves, right stick up/down, RT grip, LT open; "
        "Y success, A failure, X re-record, Start stop."
    )
    ready_key = "B"

    def __init__(self, device: str) -> None:
        self._device, self._pad = device, None
        self._pulled: set[str] = set()
        for name, value in _HINTS.items():
            sdl2.SDL_SetHint(name, value)
        if sdl2.SDL_InitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER):
            raise RobotError(f"SDL cannot read gamepads here: {sdl2.SDL_GetError().decode()}")
        self._open = True
        try:
            self._pad = _open(device)
            self._refuse_if_deflected()
        except BaseException:
            self.close()
            raise

    def update(self, intent: Intent) -> None:
        for button in self._presses():
            if button in _VERDICTS:
                intent.judge(_VERDICTS[button])
            elif button == "b":
                intent.ready = True
        if not sdl2.SDL_GameControllerGetAttached(self._pad):
            raise RobotError(f"Lost the gamepad {self._device}. Check its cable or battery.")
        pulled = {trigger for trigger in _TRIGGERS if self._axis(trigger) > _PULLED}
        for trigger in pulled - self._pulled:
            intent.grip = _TRIGGERS[trigger]
        self._pulled = pulled
        sticks = -np.array([self._axis(stick) for stick in _STICKS])
        intent.move = np.sign(sticks) * ((np.abs(sticks) - _DEAD_ZONE) / (1 - _DEAD_ZONE)).clip(0, 1)
        intent.engaged = bool(sdl2.SDL_GameControllerGetButton(self._pad, sdl2.SDL_CONTROLLER_BUTTON_RIGHTSHOULDER))

    def close(self) -> None:
        if self._open:
            sdl2.SDL_GameControllerClose(self._pad)
            sdl2.SDL_QuitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER)
            self._open, self._pad = False, None

    def _axis(self, name: str) -> float:
        axis = sdl2.SDL_GameControllerGetAxisFromString(name.encode())
        return sdl2.SDL_GameControllerGetAxis(self._pad, axis) / 32767

    def _presses(self) -> list[str]:
        """Since the last call, however short they were. This also brings the axes up to date."""
        ours = sdl2.SDL_JoystickInstanceID(sdl2.SDL_GameControllerGetJoystick(self._pad))
        event, presses = sdl2.SDL_Event(), []
        while sdl2.SDL_PollEvent(ctypes.byref(event)):
            if event.type == sdl2.SDL_CONTROLLERBUTTONDOWN and event.cbutton.which == ours:
                presses.append(sdl2.SDL_GameControllerGetStringForButton(event.cbutton.button).decode())
        return presses

    def _refuse_if_deflected(self) -> None:
        self._presses()
        for name, most in (dict.fromkeys(_STICKS, _DEAD_ZONE) | dict.fromkeys(_TRIGGERS, _PULLED)).items():
            if (deflection := abs(self._axis(name))) > most:
                raise RobotError(
                    f"The gamepad {self._device} starts with '{name}' at {deflection:.0%}, which would move the arm. "
                    "Let go of it. If nobody is touching it, it drifts, or needs a mapping in SDL_GAMECONTROLLERCONFIG."
                )


def _open(device: str) -> object:
    pads = range(sdl2.SDL_NumJoysticks())
    if device.isdecimal():
        matches = [number for number in pads if number == int(device)]
    elif sys.platform != "linux" and device == FIRST_PAD:
        matches = list(pads[:1])
    else:
        files = _event_files(device)
        matches = [number for number in pads if os.fsdecode(sdl2.SDL_JoystickPathForIndex(number) or b"") in files]
    if not matches:
        names = [f"{number} ({_name(number)})" for number in pads]
        raise RobotError(
            f"There is no gamepad {device}. Plug it in, or set teleop.device to its number or its file in /dev/input; "
            f"reading that may need the group 'input'. SDL sees {', '.join(names) or 'none'}."
        )
    if not (pad := sdl2.SDL_GameControllerOpen(matches[0])):
        raise RobotError(
            f"SDL does not know the layout of the gamepad {device} ({_name(matches[0])}). "
            "Put its mapping in SDL_GAMECONTROLLERCONFIG."
        )
    return pad


def _name(number: int) -> str:
    return (sdl2.SDL_JoystickNameForIndex(number) or b"unnamed").decode(errors="replace")


def _event_files(device: str) -> set[str]:
    """Linux has a js and an event file for each pad, and SDL goes by the latter."""
    path = Path(device).expanduser().resolve()
    siblings = Path("/sys/class/input", path.name, "device").glob("event*")
    return {str(path), *(f"/dev/input/{sibling.name}" for sibling in siblings)}
