"""Virtual pads, made by SDL, with the layouts that its table gives an Xbox pad on USB and on Bluetooth."""

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.gamepad import sdl2
from lerobot_rl.robots.inputs import Gamepad, Intent, OutcomeKey

USB = "a:b0,b:b1,x:b2,y:b3,start:b7,rightshoulder:b5,leftx:a0,lefty:a1,lefttrigger:a2,righty:a4,righttrigger:a5"
BLUETOOTH = "a:b0,b:b1,x:b3,y:b4,start:b11,rightshoulder:b7,leftx:a0,lefty:a1,righty:a3,righttrigger:a4,lefttrigger:a5"
FULL = 32767


class Pad:
    """`wired` is where its controls really are, and `told` where SDL is told that they are."""

    def __init__(self, wired, told=None):
        sdl2.SDL_SetHint(b"SDL_NO_SIGNAL_HANDLERS", b"1")
        sdl2.SDL_InitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER)
        self.number = sdl2.SDL_JoystickAttachVirtual(sdl2.SDL_JOYSTICK_TYPE_UNKNOWN, 6, 16, 0)
        self._joystick = sdl2.SDL_JoystickOpen(self.number)
        guid = bytes(sdl2.SDL_JoystickGetGUID(self._joystick).data).hex()
        sdl2.SDL_GameControllerAddMapping(f"{guid},Virtual,{told or wired},".encode())
        self._places = dict(entry.split(":") for entry in wired.split(","))
        self.set(lefttrigger=-FULL, righttrigger=-FULL)

    def set(self, **controls):
        for name, value in controls.items():
            kind, number = self._places[name][0], int(self._places[name][1:])
            setter = sdl2.SDL_JoystickSetVirtualAxis if kind == "a" else sdl2.SDL_JoystickSetVirtualButton
            setter(self._joystick, number, value)
        sdl2.SDL_JoystickUpdate()

    def unplug(self):
        sdl2.SDL_JoystickDetachVirtual(self.number)

    def close(self):
        self.unplug()
        sdl2.SDL_QuitSubSystem(sdl2.SDL_INIT_GAMECONTROLLER)


@pytest.mark.parametrize("layout", [USB, BLUETOOTH], ids=["usb", "bluetooth"])
def test_the_same_hands_do_the_same_on_either_layout(closing, layout):
    pad = closing(Pad(layout))
    gamepad, intent = closing(Gamepad(str(pad.number))), Intent()
    gamepad.update(intent)
    assert not intent.move.any() and intent.grip is None
    pad.set(righty=-FULL, righttrigger=FULL, rightshoulder=1, x=1, b=1)
    pad.set(x=0, b=0)  # both between two steps
    gamepad.update(intent)
    assert (intent.move.tolist(), intent.grip, intent.engaged) == ([0, 0, 1], True, True)
    assert (intent.outcome_key, intent.ready) == (OutcomeKey.RERECORD, True)


def test_a_pad_that_starts_deflected_is_refused(closing):
    pad = closing(Pad(BLUETOOTH, told=USB))
    with pytest.raises(RobotError, match="starts with 'righty' at 100%"):
        Gamepad(str(pad.number))


def test_a_missing_pad_is_named_with_those_that_there_are(closing, tmp_path):
    closing(Pad(USB))
    with pytest.raises(RobotError, match=r"no gamepad .*js7.*SDL sees .*\(Virtual"):
        Gamepad(str(tmp_path / "js7"))


def test_a_gamepad_takes_over_while_its_button_is_held(closing):
    pad = closing(Pad(USB))
    env = closing(lr.make_env("so101_lift", teleop={"name": "gamepad", "device": pad.number, "grace": 0}))
    script = iter([{"lefty": -FULL, "leftx": 900}, {"rightshoulder": 1}, {"righttrigger": FULL}, {"rightshoulder": 0}])
    steady = [0, 0, 0.25, 0.5]

    def policy(step):
        pad.set(**controls) if (controls := next(script, None)) else pad.unplug()
        return step.set("action", torch.tensor(steady))

    episodes = lr.rollout(env, policy)
    assert next(episodes)["action"].tolist() == [steady, [1, 0, 0, 0.5], [1, 0, 0, 1], steady]
    with pytest.raises(RobotError, match="Lost the gamepad"):
        next(episodes)
