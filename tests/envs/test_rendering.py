import contextlib
import gc
import importlib.util
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.envs.rendering import NO_OPENGL
from lerobot_rl.envs.sim.so101.expert import expert_action
from lerobot_rl.envs.sim.so101.lift import SO101Lift

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a backend to choose")

CHOOSE = """
    import os
    from lerobot_rl.envs.rendering import choose_backend
    choose_backend()
"""
RENDER = """
    from lerobot_rl.envs.sim.so101.lift import SO101Lift
    from lerobot_rl.errors import RenderingError
    env = SO101Lift()
    env.reset(seed=0)
    env.step([0, 0, 0, 0])
    try:
        print("a picture" if env.render().std() > 10 else "blank")
    except RenderingError as error:
        print(error)
"""


@pytest.fixture
def unloadable_libraries(tmp_path):
    """Environment variables under which no OpenGL library loads, as if none were installed."""
    for name in ("libEGL.so", "libOSMesa.so"):
        for suffix in ("", *(f".{version}" for version in range(10))):
            (tmp_path / f"{name}{suffix}").touch()
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def run(script, **variables):
    """The output of a script in a new process with no display, which must exit without a complaint."""
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY")
    environment = {name: value for name, value in os.environ.items() if name not in unset} | variables
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout.strip()


def red_pixels(image):
    return int((image[..., 0] > 3 * image[..., 1:].max(axis=-1).astype(int)).sum())


def test_the_video_frame_shows_the_cube(opengl):
    with SO101Lift() as env:
        env.reset(seed=0)
        frame = env.render()
    assert (frame.shape, frame.dtype) == ((240, 320, 3), np.uint8)
    assert red_pixels(frame) > 100


def test_cameras_replace_the_cubes_position_and_see_it_lifted(opengl):
    with SO101Lift(cameras=True, image_size=50) as env:
        observation, info = env.reset(seed=0)
        assert list(observation) == ["state", "front", "wrist"]
        for _ in range(40):
            observation, _, terminated, _, info = env.step(expert_action(observation["state"], info["cube_position"]))
            assert observation in env.observation_space
            assert red_pixels(observation["front"]) > 5
            if terminated:
                break
    assert info["success"]
    assert red_pixels(observation["wrist"]) > 100


def test_a_seed_gives_the_same_images_whatever_was_rendered_before(opengl):
    with SO101Lift(cameras=True) as env:
        first = env.reset(seed=0)
        env.step(np.ones(4))
        env.render()
        np.testing.assert_equal(env.reset(seed=0), first)


def test_closing_or_dropping_one_env_leaves_anothers_frames_alone(opengl):
    with SO101Lift() as kept:
        closed, dropped = SO101Lift(), SO101Lift()
        for env in (kept, closed, dropped):
            env.reset(seed=0)
            frame = env.render()
        kept.render()
        closed.close()
        closed.close()
        np.testing.assert_array_equal(kept.render(), frame)
        del env, dropped
        gc.collect()
        np.testing.assert_array_equal(kept.render(), frame)


def test_without_a_render_mode_there_is_no_frame():
    env = SO101Lift(render_mode=None)
    env.reset(seed=0)
    assert env.render() is None


@linux_only
@pytest.mark.parametrize("prelude", [CHOOSE, "\n    import mujoco"], ids=["backend first", "mujoco first"])
def test_it_renders_headless_unconfigured_and_exits_quietly_unclosed(opengl, prelude):
    assert run(prelude + RENDER) == "a picture"


@linux_only
def test_gymnasiums_own_envs_render_with_the_chosen_backend(opengl):
    script = """
    import gymnasium
    with gymnasium.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32) as env:
        env.reset()
        print(env.render().any(), flush=True)
    os._exit(0)  # on OSMesa, Gymnasium's own renderer complains at shutdown
    """
    assert run(CHOOSE + script) == "True"


@linux_only
def test_the_users_setting_is_kept():
    assert run(CHOOSE + RENDER + "    print(os.environ['MUJOCO_GL'])", MUJOCO_GL="off") == f"{NO_OPENGL}\noff"


@linux_only
@pytest.mark.parametrize("setting", [{}, {"MUJOCO_GL": "egl"}], ids=["unset", "egl"])
def test_without_opengl_it_still_steps_and_rendering_says_what_to_install(unloadable_libraries, setting):
    assert run(CHOOSE + RENDER, **unloadable_libraries, **setting) == NO_OPENGL


@linux_only
def test_an_egl_without_a_driver_is_not_chosen():
    script = CHOOSE + "    import mujoco\n    print(os.environ['MUJOCO_GL'])"
    assert run(script, __EGL_VENDOR_LIBRARY_FILENAMES=os.devnull) in ("osmesa", "disable")


@linux_only
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("gym_hil", "gym_xarm"))), reason="needs both packages")
@pytest.mark.parametrize("cameras", [False, True], ids=["without OpenGL", "with cameras, unclosed"])
def test_the_xarm_and_the_panda_run_and_exit_quietly(request, unloadable_libraries, cameras):
    if cameras:
        request.getfixturevalue("opengl")
    script = f"""
    import sys
    from lerobot_rl.envs.sim.panda.pick import PandaPick
    from lerobot_rl.envs.sim.xarm.tasks import XArmLift
    envs = [kind(cameras={cameras}, image_size=16) for kind in (XArmLift, PandaPick)]
    for env in envs:
        env.reset(seed=0)
        print(*env.step([0, 0, 0, 1])[0])
    assert "gym_xarm" not in sys.modules
    """
    expected = ["state image", "state front wrist"] if cameras else ["state environment_state"] * 2
    assert run(CHOOSE + script, **({} if cameras else unloadable_libraries)).splitlines() == expected


@pytest.mark.parametrize("name", ["Hopper-v5", "so101_lift"])
def test_an_unclosed_env_that_is_collected_during_a_frame_does_not_blank_it(opengl, monkeypatch, name):
    with contextlib.closing(lr.make_env(name)) as env:
        import mujoco

        forgotten = [lr.make_env(name)]
        forgotten.append(forgotten)  # so that only the garbage collector can free it
        expected = env.render()
        forgotten[0].render()
        draw = mujoco.mjr_render

        def draw_after_a_collection(*given, **named):
            if gc.isenabled():
                gc.collect()
            draw(*given, **named)

        monkeypatch.setattr(mujoco, "mjr_render", draw_after_a_collection)
        del forgotten
        np.testing.assert_array_equal(env.render(), expected)
        assert expected.std() > 10 and gc.isenabled()
