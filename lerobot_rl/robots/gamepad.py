"""A gamepad through SDL, which knows where each model has its sticks and buttons, and needs no display."""

import ctypes
import os
import sys
import warnings
from pathlib import Path

from lerobot_rl.errors import RobotError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using SDL2 binaries")
    import sdl2

_HINTS = {
    b"SDL_NO_SIGNAL_HANDLERS": b"1",
    b"SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS": b"1",
    b"SDL_GAMECONTROLLER_USE_BUTTON_LABELS": b"0",  # buttons go by their place, whatever is printed on them
    b"SDL_JOYSTICK_HIDAPI": b"0" if sys.platform == "linux" else b"1",  # there, so that each pad has its device file
}


class Pad:
    """`device` is a file in /dev/input, or SDL's number for the pad. Controls have SDL's names, as on an Xbox pad."""

    def __init__(self, device: str) -> None:
        self._device = device
        for name, value in _HINTS.items():
            sdl2.SDL_SetHint(name, value)
        if sdl2.SDL_InitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER):
            raise RobotError(f"SDL cannot read gamepads here: {sdl2.SDL_GetError().decode()}")
        try:
            self._pad = _open(device)
        except BaseException:
            sdl2.SDL_QuitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER)
            raise

    def poll(self) -> list[str]:
        """Bring `axis` and `is_held` up to date. Returns the buttons pressed since the last call, however briefly."""
        ours = sdl2.SDL_JoystickInstanceID(sdl2.SDL_GameControllerGetJoystick(self._pad))
        event, presses = sdl2.SDL_Event(), []
        while sdl2.SDL_PollEvent(ctypes.byref(event)):
            if event.type == sdl2.SDL_CONTROLLERBUTTONDOWN and event.cbutton.which == ours:
                presses.append(sdl2.SDL_GameControllerGetStringForButton(event.cbutton.button).decode())
        if not sdl2.SDL_GameControllerGetAttached(self._pad):
            raise RobotError(f"Lost the gamepad {self._device}. Check its cable or battery.")
        return presses

    def axis(self, name: str) -> float:
        """Within ±1 for a stick, and from 0 to 1 for a trigger."""
        axis = sdl2.SDL_GameControllerGetAxisFromString(name.encode())
        return sdl2.SDL_GameControllerGetAxis(self._pad, axis) / 32767

    def is_held(self, name: str) -> bool:
        button = sdl2.SDL_GameControllerGetButtonFromString(name.encode())
        return bool(sdl2.SDL_GameControllerGetButton(self._pad, button))

    def close(self) -> None:
        if self._pad:
            sdl2.SDL_GameControllerClose(self._pad)
            sdl2.SDL_QuitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER)
            self._pad = None


def _open(device: str) -> object:
    pads = range(sdl2.SDL_NumJoysticks())
    if device.isdecimal():
        matches = [number for number in pads if number == int(device)]
    elif sys.platform != "linux" and device.startswith("/dev/input/js"):
        matches = [number for number in pads if device == f"/dev/input/js{number}"]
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
