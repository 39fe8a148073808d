"""Before a policy moves a robot: the wait for a person, if the cameras do not see what they should."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from lerobot_rl import durable
from lerobot_rl.envs.real.reset_phase import Operator, ResetPhase, announce
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.cameras import CameraError, CameraGroup
from lerobot_rl.robots.prompts import until_enter
from lerobot_rl.robots.scene import Mismatch, Scene

_REFRESH = 0.5  # seconds between looks, while somebody puts a camera back
_MATCH = "The cameras now match the demonstrations."
_ADVICE = "Put that right before going on."
_LAST_WORD = "That is still so. If you go on again, the run accepts it."


class Expectation(NamedTuple):
    """One policy's. `seen` cuts a camera's `[3, H, W]` frame to what that policy sees of it."""

    scene: Scene
    seen: Callable[[np.ndarray, str], np.ndarray]


class _Finding(NamedTuple):
    mismatch: Mismatch
    then: np.ndarray  # each uint8 [H, W, 3]
    now: np.ndarray
    overlay: np.ndarray


class SceneGate:
    """Only a person's go-ahead ends the wait: one once the cameras match, or two in a row to accept them as they are.

    Args:
        expectations: Is called before the first episode. Every one is checked each time, so that in a blind trial
            a wait says nothing of which policy is next.
        picture: The PNG file in which to show what differs.
    """

    def __init__(self, expectations: Callable[[], list[Expectation]], picture: Path) -> None:
        self._find_expectations = expectations
        self._expectations: list[Expectation] | None = None
        self._picture = picture
        self._accepted: set[str] = set()  # cameras

    def check(self, cameras: CameraGroup, reset_phase: ResetPhase, operator: Operator | None) -> None:
        ui: OperatorUI = getattr(operator, "ui", None) or OperatorUI()
        if reset_phase.is_over() or not self._look(cameras):
            return
        reset_phase.refresh()  # a camera is late, and may have shown the way to the start
        warned: set[str] = set()
        go_aheads = 0  # since the last new warning
        while not reset_phase.is_over():
            findings = self._look(cameras)
            go_aheads = go_aheads + 1 if findings.keys() <= warned else 0
            warned = set(findings)
            if not findings:
                return
            if go_aheads == 2:
                self._accepted |= warned
                announce(f"For the rest of this run, nothing is checked of: {', '.join(findings)}.")
                return
            try:
                self._wait(findings, _LAST_WORD if go_aheads else _ADVICE, cameras, reset_phase, operator, ui)
            finally:
                ui.show_scene(None, {})

    def _look(self, cameras: CameraGroup) -> dict[str, _Finding]:
        """By camera."""
        if self._expectations is None:
            self._expectations = self._find_expectations()
        frames = cameras.read() if self._expectations else {}
        findings = {}
        for scene, seen in self._expectations:
            views = {name: seen(frame.transpose(2, 0, 1), name) for name, frame in frames.items()}
            for mismatch in scene.mismatches(views, self._accepted):
                findings[mismatch.camera] = _Finding(mismatch, *scene.pictures(mismatch.camera, views[mismatch.camera]))
        return findings

    def _wait(
        self,
        findings: dict[str, _Finding],
        advice: str,
        cameras: CameraGroup,
        reset_phase: ResetPhase,
        operator: Operator | None,
        ui: OperatorUI,
    ) -> None:
        """For one go-ahead, with the pictures kept up to date."""
        self._show(findings, advice, ui)
        announce(f"{_in_words(findings)} {self._picture} shows it beside the demonstrations. {advice}")
        is_ready = self._invite(operator)
        looked_at = time.monotonic()

        def is_answered() -> bool:
            nonlocal findings, looked_at
            if time.monotonic() - looked_at > _REFRESH:
                before = findings
                findings = self._look(cameras)
                self._show(findings, advice, ui)
                if before.keys() != findings.keys():
                    announce(_in_words(findings))
                looked_at = time.monotonic()
            return is_ready()

        reset_phase.wait_until(is_answered)

    def _invite(self, operator: Operator | None) -> Callable[[], bool]:
        if operator:
            operator.invite(None, powering=False)
            return operator.is_ready
        asking = until_enter("Stand clear: the policy moves next.", fresh=True)

        def is_ready() -> bool:
            try:
                return next(asking, True) is not None
            except RobotError as error:
                raise CameraError(
                    f"The cameras do not match the demonstrations, as {self._picture} shows, and nobody is there to "
                    "answer. Put them back; or, if they are meant to differ, pass scene=off."
                ) from error

        return is_ready

    def _show(self, findings: Mapping[str, _Finding], advice: str, ui: OperatorUI) -> None:
        note = f"{_in_words(findings)} {advice}" if findings else _MATCH
        ui.show_scene(note, {name: finding.overlay for name, finding in findings.items()})
        if findings:
            with durable.atomic_path(self._picture) as draft:
                _sheet(findings).save(draft, "PNG", compress_level=1)


def _in_words(findings: Mapping[str, _Finding]) -> str:
    return " ".join(finding.mismatch.text for finding in findings.values()) or _MATCH


def _sheet(findings: Mapping[str, _Finding]) -> Image.Image:
    """A row for each camera."""
    height, width = np.max([finding.now.shape[:2] for finding in findings.values()], 0) + 8
    sheet = Image.new("RGB", (3 * width, len(findings) * height), "white")
    draw = ImageDraw.Draw(sheet)
    for row, (name, finding) in enumerate(findings.items()):
        for column, (title, picture) in enumerate(zip(("demonstrations", "now", "both"), finding[1:], strict=True)):
            left, top = column * width + 4, row * height + 4
            sheet.paste(Image.fromarray(picture), (left, top))
            draw.text(
                (left + 8, top + 8), f"{name}: {title}", "white", font_size=20, stroke_width=2, stroke_fill="black"
            )
    return sheet
