"""The file of an exported policy, and what it says of itself."""

import io
import json
from pathlib import Path
from typing import Any

import torch

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.contract import history_of
from lerobot_rl.agents.export.standalone import STEP, TASK, input_name, standalone
from lerobot_rl.agents.make import name_of
from lerobot_rl.agents.tasks import known_tasks
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import key_name

FORMAT = "lerobot_rl exported policy"
VERSION = 1
DESCRIPTION = "policy.json"  # among the archive's extra files


def write_policy(agent: Agent, path: Path) -> None:
    module = standalone(agent)
    inputs = module.example_inputs()
    try:
        with torch.no_grad():
            actions = module(**inputs)
            program = torch.export.export(module, (), inputs, strict=False)
    except Exception as error:  # as a backbone's own code may cause
        raise ConfigError(f"torch.export cannot follow this policy: {' '.join(str(error).split()):.400}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has this machine's paths
    program.example_inputs = None  # which would be saved as a pickle
    description = _describe(agent, inputs, actions, module.play)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={DESCRIPTION: json.dumps(description, indent=2)})
    with durable.atomic_path(path) as draft:
        draft.write_bytes(archive.getbuffer())


def _describe(agent: Agent, inputs: dict[str, torch.Tensor], actions: torch.Tensor, play: int) -> dict[str, Any]:
    spaces = agent.spaces
    data_spec = spaces.data_spec
    history = history_of(agent.policy)
    described = {name: _layout_of(example) for name, example in inputs.items()}
    for key, field in spaces.observations.items():
        entry = described[input_name(key)]
        entry |= _names_and_units(agent, key_name(key))
        if field.is_image:
            entry["layout"] = "RGB from 0 to 255, as [3, height, width]"
        if key[-1] in data_spec.cameras:
            entry["camera"] = data_spec.cameras[key[-1]]
        if history:
            entry["history"] = f"the last {history}, oldest first; at an episode's start, the first is repeated"
    if TASK in described:
        described[TASK]["meaning"] = "the task's place in 'tasks'"
    if STEP in described:
        described[STEP]["meaning"] = "counts the calls from 0, at an episode's start or when an operator hands back"
    output = _layout_of(actions) | _names_and_units(agent, "action") | {"play": play}
    if spaces.bounds:
        output["low"], output["high"] = spaces.bounds
    if spaces.choices:
        output["choices"] = spaces.choices
    return {
        "format": FORMAT,
        "version": VERSION,
        "agent": name_of(agent),
        "usage": "actions = torch.export.load(path).module()(**inputs); play the first 'play' of them, and call again",
        "fps": data_spec.fps,
        "robot": data_spec.robot,
        "inputs": described,
        "output": output,
        "tasks": list(known_tasks(agent.policy)),
        "torch": str(torch.__version__),
    }


def _layout_of(example: torch.Tensor) -> dict[str, Any]:
    return {"shape": list(example.shape), "dtype": str(example.dtype).removeprefix("torch.")}


def _names_and_units(agent: Agent, name: str) -> dict[str, list[str]]:
    data_spec = agent.spaces.data_spec
    parts = {"names": data_spec.names, "units": data_spec.units}
    return {part: known[name] for part, known in parts.items() if name in known}
