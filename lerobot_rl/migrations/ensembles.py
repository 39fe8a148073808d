"""Checkpoints in which each member of an ensemble was a network of its own, with its own optimiser state."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def stack_members(state: dict[str, Any], prefix: str) -> None:
    """In a module's state, replace each `{prefix}{member}.{layer}.{name}` by one `{prefix}layers.{layer}.{name}`."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)\.(\d+\.\w+)")
    found: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for key in list(state):
        match = pattern.fullmatch(key)
        if match:
            found[match[2]][int(match[1])] = state.pop(key)
    for name, members in found.items():
        state[f"{prefix}layers.{name}"] = _stacked([members[number] for number in sorted(members)])


def stack_moments(state: Mapping[str, Any], blocks: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The state of an Adam whose weights are, in order, these `(members, tensors)`; 0 members for a plain weight."""
    (group,) = state["param_groups"]
    count = sum(tensors for _, tensors in blocks)
    earlier_count = sum(max(members, 1) * tensors for members, tensors in blocks)
    if len(group["params"]) != earlier_count:
        return dict(state)
    moments = {}
    old = 0
    new = 0
    for members, tensors in blocks:
        for tensor in range(tensors):
            first = state["state"].get(old + tensor)
            if first and members and first["exp_avg"].ndim < 3:
                each = [state["state"][old + member * tensors + tensor] for member in range(members)]
                stacked = {name: _stacked([part[name] for part in each]) for name in ("exp_avg", "exp_avg_sq")}
                moments[new + tensor] = first | stacked
            elif first:
                moments[new + tensor] = first
        old += max(members, 1) * tensors
        new += tensors
    return {"state": moments, "param_groups": [group | {"params": list(range(count))}]}


def _stacked(members: Sequence[torch.Tensor]) -> torch.Tensor:
    """A matrix was `[outputs, inputs]` and a vector `[outputs]`. They are `[members, inputs or 1, outputs]`."""
    return torch.stack([each.T if each.ndim == 2 else each[None] for each in members]).contiguous()
