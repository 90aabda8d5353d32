"""What calibration keeps of the activations. Its size does not grow with the samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from npubridge.ir.tensor import Array, Tensor


@dataclass(frozen=True)
class Statistics:
    """Each row holds the extremes of some samples, which are all held out or all not."""

    columns: Mapping[Tensor, slice]  # one for each channel, or one in all
    peak_columns: Mapping[Tensor, int]  # of softmaxes: the lowest of their rows' peaks
    minima: Array
    maxima: Array
    counts: Array  # of samples in each row
    is_held_out: Array

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self.columns

    def lows(self, tensor: Tensor) -> Array:
        return self.minima[:, self.columns[tensor]]

    def highs(self, tensor: Tensor) -> Array:
        return self.maxima[:, self.columns[tensor]]

    def lowest_peak(self, softmax: Tensor) -> float:
        return float(self.minima[:, self.peak_columns[softmax]].min())

    def without_held_out(self) -> "Statistics":
        kept = ~self.is_held_out
        fields = ("minima", "maxima", "counts", "is_held_out")
        return replace(self, **{name: getattr(self, name)[kept] for name in fields})
