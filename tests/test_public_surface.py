"""What programs may rely on, against its record. `python -m tests.test_public_surface` writes the record anew.

A line may gain an optional argument or an option, and lines may be added. Any other change breaks somebody's program.
"""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import lerobot_rl as lr
from lerobot_rl.agents import registry as catalogue_of_agents
from lerobot_rl.cli.config import compose, experiments
from lerobot_rl.cli.main import COMMANDS
from lerobot_rl.collect.grpc import link_pb2
from lerobot_rl.config.options import groups_of
from lerobot_rl.data.options import IMPORT_OPTIONS
from lerobot_rl.envs import registry
from lerobot_rl.replay.sampling.options import SampleOptions
from tests.commands import options_class

RECORD = Path(__file__).with_name("public_surface.txt")
SAMPLER = (
    "bind reseed restart draw sample can_sample state_dict load_state_dict dumps loads ran_out drops_short_batches"
    " take_priorities"
)
INTERNAL = {name: SAMPLER.split() for name in ("EpochSampler", "PrioritizedSampler", "UniformSampler", "WindowSampler")}
INTERNAL |= {"RandomShift": ["forward", "get_extra_state", "set_extra_state"], "ExperienceReplay": ["narrowed"]}
RETURNED = {
    "training.reward:RewardClassifier": ["wrap", "relabel"],
}


def signature(name, member):
    if isinstance(member, property):
        return name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def own_members(kind):
    """The buffer is one class in three files."""
    parts = kind.__mro__[:3] if kind is lr.ExperienceReplay else [kind]
    return {name: member for part in parts for name, member in vars(part).items()}


def library():
    for name in sorted(set(lr.__all__) - {"LeRobotRLError"}):
        yield signature(name, value := getattr(lr, name))
        for method, member in sorted(own_members(value).items()) if inspect.isclass(value) else ():
            hidden = method.startswith("_") or method in INTERNAL.get(name, ())
            if not hidden and (callable(member) or isinstance(member, property)):
                yield signature(f"{name}.{method}", member)
    for place, methods in RETURNED.items():
        kind = pkgutil.resolve_name(f"lerobot_rl.{place}")
        yield from (signature(f"{kind.__name__}.{method}", getattr(kind, method)) for method in methods)
    yield f"sampling options: {' '.join(sorted(SampleOptions.__annotations__))}"
    yield f"import options: {' '.join(sorted(IMPORT_OPTIONS))}"
    for name, (_, settings) in catalogue_of_agents.OWN_AGENTS.items():
        yield f"agent {name}: {' '.join(sorted(field.name for field in dataclasses.fields(settings)))}"
    yield from (signature(f"env {name}", registry.load(task.env)) for name, task in registry.OWN_ENVS.items())
    yield from (signature(f"teleop {name}", registry.load(place)) for name, place in registry.TELEOPERATORS.items())


def command_line():
    yield f"commands: {' '.join(sorted(COMMANDS))}"
    groups = {}
    for command in sorted(COMMANDS):
        kind = options_class(command)
        groups |= (own := groups_of(kind))
        keys = [key for key, _ in compose.nodes(compose.composed(kind, [], {})) if key.partition(".")[0] not in own]
        yield f"command {command}: {' '.join([*sorted(keys), *(f'<{group}>' for group in sorted(own))])}".strip()
    for group, default in sorted(groups.items()):
        for name in sorted(set(default.names()) - catalogue_of_agents._registered.keys()):
            yield f"group {group}={name}: {' '.join(sorted(each.name for each in default.parameters(name)))}".strip()
    yield f"experiments: {' '.join(experiments.ours())}"


def link():
    for service in link_pb2.DESCRIPTOR.services_by_name.values():
        yield from (f"route {m.full_name}({m.input_type.name}) {m.output_type.name}" for m in service.methods)
    for name, message in sorted(link_pb2.DESCRIPTOR.message_types_by_name.items()):
        yield f"message {name}: {' '.join(f'{field.name}={field.number}' for field in message.fields)}".strip()


def surface():
    return [*library(), *command_line(), *link()]


def test_the_public_surface_is_as_recorded():
    assert surface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
