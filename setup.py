"""The packages are found, but for the two that are installed from beside the source; pyproject.toml maps those."""

from setuptools import find_namespace_packages, setup

found = find_namespace_packages(include=["lerobot_rl*"], exclude=["*.__pycache__"])
setup(packages=[*found, "lerobot_rl.configs", "lerobot_rl.datasets"])
