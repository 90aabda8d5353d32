"""What calibration keeps of the activations. Its size does not grow with the samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from npubridge.execute.samples import Role
from npubridge.ir.tensor import Array, Tensor


@dataclass(frozen=True)
class Extremes:
    """[rows, channels]. A row is of some samples in one role, and the rows go by role."""

    lows: Array
    highs: Array
    rows: tuple[int, ...]  # up to and with each role
    samples: tuple[int, ...]  # likewise


@dataclass(frozen=True)
class Statistics:
    extremes: Mapping[Tensor, Extremes]
    row_peaks: Mapping[Tensor, Extremes]  # of the input of an op that compares along rows
    means: Mapping[Tensor, Array]  # of each channel that weights read
    last_role: Role = Role.TEST  # of the samples that count

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self.extremes

    def count(self, tensor: Tensor) -> int:
        return self.extremes[tensor].samples[self.last_role]

    def lows(self, tensor: Tensor) -> Array:
        found = self.extremes[tensor]
        return found.lows[: found.rows[self.last_role]]

    def highs(self, tensor: Tensor) -> Array:
        found = self.extremes[tensor]
        return found.highs[: found.rows[self.last_role]]

    def lowest_peak(self, op: Tensor) -> float:
        found = self.row_peaks[op]
        return float(found.lows[: found.rows[self.last_role]].min())

    def up_to(self, role: Role) -> "Statistics":
        return replace(self, last_role=role)
