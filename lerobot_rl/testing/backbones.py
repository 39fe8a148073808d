"""A tiny vision model with random weights, to stand in for a pretrained one."""

from pathlib import Path

import torch
import transformers


def save_resnet(folder: Path, seed: int) -> str:
    """Returns what an agent's `backbone` takes."""
    torch.manual_seed(seed)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    return str(folder)
