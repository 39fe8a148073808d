"""Options as plain Python, whatever library the caller keeps them in."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """With dicts, lists and numbers in place of OmegaConf's containers and NumPy's scalars, at any depth."""
    is_config = type(value).__module__.startswith("omegaconf.")
    if type(value) is dict or (is_config and isinstance(value, Mapping)):
        return {key: plain(item) for key, item in value.items()}
    if type(value) is list or is_config:
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
