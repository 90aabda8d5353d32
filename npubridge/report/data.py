"""What a report holds. The fields are the keys of its JSON form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class PortEntry:
    """An input or output as the file holds it: real = (quantized - zero_point) * scale."""

    name: str
    shape: tuple[int, ...]
    source_shape: tuple[int, ...]
    layout: Literal["source", "nhwc"]
    dtype: str
    scale: float | None = None
    zero_point: int | None = None
    # Of an input that takes raw pixels and normalises them itself.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    # Of an output, against the float graph.
    snr_db: float | None = None
    max_error: float | None = None
    state: str | None = None  # of an input: the output that feeds it at the next step
    # Of an output that joins unlike ranges: each part's ratio. `snr_db` is then the lowest.
    parts_snr_db: tuple[float, ...] = ()
    source_dtype: str | None = None  # int64 or bool, where the file holds them in another type
    # Of an output, where its kind allows.
    agreement: float | None = None  # the share of rows whose top class is the float model's
    cosine: float | None = None  # the mean cosine to the float embedding
    equal_share: float | None = None  # of the values of an integer output
    varying_snr_db: float | None = None  # about the mean, for the worst channel or part
    uncertainty_db: float | None = None  # the standard error of `snr_db`
    signature: str | None = None  # in the report on a file that has several


@dataclass(frozen=True)
class OpEntry:
    """One operator of the file, in the file's order."""

    op: str
    version: int
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    reads: tuple[int, ...]  # the positions of the operators that feed it
    macs: int
    # "boundary" is a cast at a float input or output, which the CPU does.
    device: Literal["npu", "cpu", "boundary"]
    subgraph: int | None = None
    reason: str | None = None
    remedy: str | None = None
    snr_db: float | None = None  # with all the error before it
    own_snr_db: float | None = None  # from exact inputs
    modules: tuple[str, ...] = ()  # the PyTorch module paths of its source nodes
    # Of an op on the NPU: no evidence shows that the compiler maps it. `reason` says why.
    uncertain: bool = False
    signature: str | None = None  # in the report on a file that has several


@dataclass(frozen=True)
class RuleEntry:
    name: str
    count: int
    summary: str
    approximate: bool = False
    notes: tuple[str, ...] = ()
    snr_db: float | None = None  # of an approximation: what it alone leaves, in float
    recognised_only: bool = False  # the pattern is still written as several ops


@dataclass(frozen=True)
class Step:
    """An accuracy step that was tried, and its gain on held-out samples."""

    name: str
    gain_db: float
    kept: bool
    time_ratio: float | None = None  # the file's estimated time with the step over that without


@dataclass(frozen=True)
class Provenance:
    """What is needed to make a file again, apart from the source and the samples themselves."""

    version: str  # of npubridge
    arguments: Mapping[str, Any] = field(hash=False)  # as JSON values
    source_hash: str


@dataclass(frozen=True)
class CompilerVerdict:
    compiler: str
    npu_ops: int
    cpu_ops: int
    agrees: bool  # with the report's own placement
    output: str  # the compiled file
    cycles: int | None = None
    refusals: tuple[str, ...] = ()
    accelerator: str | None = None
    version: str | None = None  # the compiler's


@dataclass(frozen=True)
class TensorEntry:
    name: str  # of the input, or of the source node that computes it
    shape: tuple[int, ...]
    dtype: str
    bytes: int


@dataclass(frozen=True)
class MemoryUse:
    """What the model needs on a microcontroller."""

    sram_bytes: int
    flash_bytes: int
    estimated: bool  # from the sizes of the tensors, not by Vela
    sram_budget: int | None = None
    dram_bytes: int = 0  # where Vela compiled for a system that has DRAM
    # The largest tensors that are alive together, where the file's own order needs most memory.
    peak_tensors: tuple[TensorEntry, ...] = ()


@dataclass(frozen=True, repr=False)
class Findings:
    """The data of a Report, which adds the ways to show and store it."""

    target: str
    precision: str
    file_bytes: int | None  # None where no file was written
    inputs: tuple[PortEntry, ...]
    outputs: tuple[PortEntry, ...]
    ops: tuple[OpEntry, ...]
    fusions: tuple[RuleEntry, ...] = ()
    rewrites: tuple[RuleEntry, ...] = ()
    steps: tuple[Step, ...] = ()
    calibration_samples: int = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    compiler: CompilerVerdict | None = None
    checked_samples: int = 0  # on which the errors are measured; the ranges did not see them
    min_runtime: str | None = None  # the oldest TensorFlow Lite release that runs the file
    placement_for: str | None = None  # the accelerator and compiler that the placement holds for
    memory: MemoryUse | None = None
    model: str | None = None  # the name of the source's file or class, without any folder
    metric: float | None = None  # the user's own score
    estimated_cost: float | None = None  # by the target's cost model, in about cycles
    provenance: Provenance | None = None
    # Each entry point's own report; empty for a file that has only one.
    signatures: Mapping[str, Self] = field(default_factory=dict, hash=False)
    # Of a generative model, such as perplexity, float_perplexity and top_token_agreement.
    language: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def uncertain_ops(self) -> list[OpEntry]:
        return [op for op in self.ops if op.uncertain]

    @property
    def cpu_ops(self) -> list[OpEntry]:
        """The operators that leave the accelerator, less the casts at the boundary."""
        return [op for op in self.ops if op.device == "cpu"]

    @property
    def subgraphs(self) -> int:
        """On the accelerator; with several signatures, the most that any has."""
        return len({op.subgraph for op in self.ops} - {None})

    @property
    def npu_mac_share(self) -> float:
        total = sum(op.macs for op in self.ops)
        if not total:
            return float(self.subgraphs > 0)
        return sum(op.macs for op in self.ops if op.device == "npu") / total
