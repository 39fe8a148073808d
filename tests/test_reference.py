"""The docstrings from which the reference is built are complete, and their examples run.

Every public function, class and method describes all its arguments under `Args:`. Each function and class has an
`Example:`. So does each method, unless an example of its class, or of a base class, calls it.
"""

import inspect
import re
import textwrap

import pytest

import lerobot_rl as lr
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.training.reward import RewardClassifier
from tests.paths import ROOT

NAMES = {name: getattr(lr, name) for name in lr.__all__} | {"RobotEnv": RobotEnv}
CLASSES = {**NAMES, "RewardClassifier": RewardClassifier}
RECORDED = re.findall(r"^(\w+)\.(\w+)", (ROOT / "tests/public_surface.txt").read_text(), re.M)
MEMBERS = {f"{owner}.{name}": getattr(CLASSES[owner], name) for owner, name in RECORDED}
PUBLIC = {**NAMES, **MEMBERS}
CALLABLES = [name for name, value in PUBLIC.items() if callable(value)]


def docstring(value):
    """Its own, or else that of the method of ours which it overrides."""
    if value.__doc__ or not inspect.isfunction(value):
        return inspect.cleandoc(value.__doc__ or "")
    owner = getattr(inspect.getmodule(value), value.__qualname__.partition(".")[0])
    overridden = [vars(base).get(value.__name__) for base in our_classes(owner)]
    return next((inspect.cleandoc(each.__doc__) for each in overridden if each and each.__doc__), "")


def our_classes(kind):
    return [base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("lerobot_rl.")]


def section(value, titles):
    found = re.findall(rf"^(?:{titles}):\n((?:(?: .*)?(?:\n|$))*)", docstring(value), re.M)
    return "\n".join(map(textwrap.dedent, found))


def examples(value):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", section(value, "Examples?"), re.S | re.M)
    return [textwrap.dedent(block) for block in blocks]


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_a_docstring(name):
    assert docstring(PUBLIC[name])


@pytest.mark.parametrize("name", [name for name in CALLABLES if name != "LeRobotRLError"])
def test_every_argument_is_described(name):
    """Each entry names one argument. More may follow, for the keys of `**options`."""
    parameters = inspect.signature(PUBLIC[name]).parameters
    described = re.findall(r"^\*{0,2}(\w+)(?: \(.*?\))?:\s+\S", section(PUBLIC[name], "Args|Attributes"), re.M)
    assert not parameters.keys() - {"self", *described}

    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        assert not set(re.findall(r"^(\w+):", section(PUBLIC[name], "Args"), re.M)) - parameters.keys()


@pytest.mark.parametrize("name", CALLABLES)
def test_it_has_an_example(name):
    if name in NAMES or examples(PUBLIC[name]):
        assert examples(PUBLIC[name])
        return
    owner, method = name.split(".")
    classes = our_classes(CLASSES[owner])
    methods = [value for kind in classes for value in vars(kind).values() if inspect.isfunction(value)]
    code = "".join(block for value in [*classes, *methods] for block in examples(value))
    assert re.search(rf"(\.|def ){method}\(", code)


EXAMPLES = {block: name for name, value in reversed({**CLASSES, **MEMBERS}.items()) for block in examples(value)}


@pytest.mark.parametrize("block", EXAMPLES, ids=EXAMPLES.values())
def test_the_example_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, {"lr": lr, "__name__": "example"})
