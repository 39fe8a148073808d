"""What programs may rely on, against its record. `python -m tests.test_public_surface` writes the record anew.

A line may gain an optional argument or an option, and lines may be added. Any other change needs an upgrade step in
CHANGELOG.md. A class's member is recorded once the manual shows it. It then stays, since the reference shows all
that are recorded.
"""

import inspect
import re
from pathlib import Path

import lerobot_rl as lr
from lerobot_rl.cli.config import experiments
from lerobot_rl.cli.main import COMMANDS
from lerobot_rl.config.options import groups_of, options_of
from lerobot_rl.data.options import IMPORT_OPTIONS
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.training.reward import RewardClassifier
from tests.commands import options_class
from tests.paths import ROOT

RECORD = Path(__file__).with_name("public_surface.txt")
STOCK = ("can_sample", "dumps", "forward", "loads", "sample")  # which the manual shows of a buffer only


def shown_names():
    """The words in the manual's code, but for its pages on the source."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.stem not in ("architecture", "contributing"))
    code = re.findall(r"```python.*?```|`[^`\n]+`", text, re.S)
    return set(re.findall(r"\w+", " ".join(code)))


def signature(name, member):
    if isinstance(member, property):
        return name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def members(kind, shown):
    recorded = re.findall(rf"^{kind.__name__}\.(\w+)", RECORD.read_text(), re.M)
    for name in sorted(vars(kind).keys() & {*shown, *recorded}):
        member = getattr(kind, name)
        is_torchrls = issubclass(kind, lr.StepSampler | lr.RandomShift) and name in STOCK
        if not (name.startswith("_") or is_torchrls) and (callable(member) or isinstance(member, property)):
            yield signature(f"{kind.__name__}.{name}", member)


def library():
    shown = shown_names()
    for name in sorted(set(lr.__all__) - {"LeRobotRLError"}):
        value = getattr(lr, name)
        yield signature(name, value)
        if inspect.isclass(value):
            yield from members(value, shown)
    yield from members(RewardClassifier, shown)
    yield f"sampling options: {' '.join(sorted(SampleOptions.__annotations__))}"
    yield f"import options: {' '.join(sorted(IMPORT_OPTIONS))}"


def command_line():
    groups = {}
    for command in sorted(COMMANDS):
        kind = options_class(command)
        own = groups_of(kind)
        groups |= own
        keys = [key for key in options_of(kind) if key.partition(".")[0] not in own]
        yield f"command {command}: {' '.join([*sorted(keys), *(f'<{group}>' for group in sorted(own))])}".strip()
    for group, default in sorted(groups.items()):
        for name in sorted(default.names()):
            yield f"group {group}={name}: {' '.join(sorted(each.name for each in default.parameters(name)))}".strip()
    yield f"experiments: {' '.join(experiments.ours())}"


def surface():
    return [*library(), *command_line()]


def test_the_public_surface_is_as_recorded():
    assert surface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
