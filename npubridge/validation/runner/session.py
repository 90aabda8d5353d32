"""What every way of running a model has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from .errors import SetupError


@dataclass(frozen=True)
class Placement:
    """Which ops a delegate runs. None stands for what the runtime does not tell."""

    name: str
    partitions: int
    delegated: set[int] | None
    cpu_ops: dict[str, int] | None
    op_names: list[str] | None = None


class Session(ABC):
    """A loaded model. Inputs and outputs go by position, in the file's own types."""

    @abstractmethod
    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for one sample."""

    @abstractmethod
    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        """Where the ops run. Finding that out may need a run on one of these samples."""

    @abstractmethod
    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        """Milliseconds: load, warm_up, mean, median and p95."""

    def run_all(self, inputs: Sequence[np.ndarray], state: dict[int, int]) -> list[np.ndarray]:
        """Run the samples in order. After the first, each state input gets its own output."""
        results: list[list[np.ndarray]] = []
        for sample in zip(*inputs):
            feeds = list(sample)
            if results:
                for place, source in state.items():
                    feeds[place] = results[-1][source]
            results.append(self.run(feeds))
        if len({tuple(output.shape for output in result) for result in results}) > 1:
            raise SetupError("the output shapes depend on the data. Only static ones are compared.")
        return [np.stack(outputs) for outputs in zip(*results)]
