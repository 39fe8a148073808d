"""The consecutive steps that are kept of each episode, and the filters that narrow them."""

import abc
from typing import NamedTuple

import numpy as np

from lerobot_rl.spec.episode import Schema
from lerobot_rl.store.folder import BufferFolder


class Runs(NamedTuple):
    """For each of some episodes, the consecutive steps that are kept."""

    numbers: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def where(self, chosen: np.ndarray) -> "Runs":
        return Runs(self.numbers[chosen], self.starts[chosen], self.stops[chosen])


class RunFilter(abc.ABC):
    """Drops episodes, or their first steps, by what is stored of them."""

    @abc.abstractmethod
    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        """The caller holds the folder's lock."""

    def keeps_unfinished(self, folder: BufferFolder, schema: Schema) -> bool:
        """Whether it would keep all of any episode of this schema that is under way."""
        return False
