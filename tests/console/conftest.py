import contextlib

import pytest

from lerobot_rl.console.review import viewing
from lerobot_rl.testing import console
from lerobot_rl.testing.waiting import PATIENCE
from tests.console.running import Running


@pytest.fixture
def arm(rig):
    """Makes an emulator that runs in real time, and returns it with the arguments for a quick env on it."""

    def make(**emulated):
        emulator, reach = rig(lockstep=False, **emulated)
        quick = {"timeout": 2, "reset_speed": 20, "reset_pause": 0, "max_frame_age": 200, "max_steps": 100_000}
        return emulator, ["env=robot", *(f"env.{name}={value}" for name, value in (reach | quick).items())]

    return make


@pytest.fixture
def start(capsys, tmp_path, monkeypatch, closing):
    """Starts a command, and returns it with a page that has seen it wait."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, phase="ready"):
        job = Running(capsys, [*arguments])
        page = closing(console.Socket(job.address))
        page.wait_for(phase=phase)
        return job, page

    return run


@pytest.fixture
def view(tmp_path, monkeypatch):
    """Serves the review page from this process, and returns its address."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(viewing(path, **options))


@pytest.fixture(scope="module")
def browser():
    with console.chromium() as opened:
        yield opened


@pytest.fixture
def tab(browser):
    """Opens an address, and afterwards checks that no script failed and that nothing was asked of another place."""
    contexts, troubles = {}, []

    def open_(address, script="", *, phone=False):
        if phone not in contexts:
            size = console.PHONE if phone else console.LAPTOP
            contexts[phone] = browser.new_context(viewport=size, is_mobile=phone, has_touch=phone)
            contexts[phone].set_default_timeout(1000 * PATIENCE)
        page, home = contexts[phone].new_page(), address.partition("?")[0]
        page.on("pageerror", troubles.append)
        page.on("request", lambda request: request.url.startswith((home, "data:")) or troubles.append(request.url))
        page.add_init_script(script)
        page.goto(address)
        return page

    yield open_
    for context in contexts.values():
        context.close()
    assert not troubles
