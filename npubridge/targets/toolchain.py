"""What a vendor's package says of its compiler: how to find it, run it and read its verdict."""

import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from npubridge.errors import ConversionError
from npubridge.tflite.model import Operator
from npubridge.tflite.reader import read

# Runs the compiler with these arguments, and returns what it printed.
Run = Callable[[Sequence[str]], str]


@dataclass(frozen=True)
class Job:
    """One file to compile, and its ops by their predicted place."""

    model: Path
    output: Path  # beside the model, in a folder that is deleted afterwards
    npu: list[Operator]
    cpu: list[Operator]
    boundary: list[Operator]
    withheld: list[Operator]  # on the CPU by choice, so the compiler must be told to leave them
    sram_budget: int | None = None


@dataclass(frozen=True)
class CompilerOutcome:
    on_cpu: Mapping[str, int]  # how many ops of each type, the casts at the boundary included
    refusals: Sequence[str] = ()
    cycles: int | None = None
    accelerator: str | None = None
    version: str | None = None
    memory: tuple[int, int, int] | None = None  # bytes of SRAM, flash and DRAM


class Toolchain:
    """A vendor's compiler. A subclass sets `name` and `suffix`, and defines `flags`."""

    name: ClassVar[str]
    suffix: ClassVar[str] = "_compiled"  # model.tflite becomes model_compiled.tflite
    if_missing: ClassVar[str] = "is not on the PATH."
    # With these flags it plans a microcontroller's memory, which each report then gives.
    memory_flags: ClassVar[tuple[str, ...] | None] = None

    def __init__(
        self, accelerator: str | None, default: str | None, arguments: Sequence[str]
    ) -> None:
        """The user's accelerator, the target's, and the user's own arguments for the compiler."""
        self.accelerator, self.default, self.arguments = accelerator, default, arguments

    @classmethod
    def find(cls) -> list[str] | None:
        """The command that starts it, if it is installed."""
        return [path] if (path := shutil.which(cls.name)) else None

    def accelerator_flags(self) -> list[str]:
        if self.accelerator:
            raise ConversionError(f"{self.name} has one accelerator. Leave out --accelerator.")
        return []

    def check(self, run: Run) -> None:
        """Fail before the conversion if the compiler will refuse the user's arguments."""

    def flags(self, job: Job) -> list[str]:
        """The arguments that make it compile `job.model` into `job.output`."""
        raise NotImplementedError

    def cannot_withhold(self, job: Job) -> list[Operator]:
        """Those of `job.withheld` that the flags do not keep on the CPU."""
        return job.withheld

    def read(self, job: Job, printed: str) -> CompilerOutcome:
        """The verdict. Most compilers put a custom op in the place of what they take."""
        left = Counter(op.name for op in left_on_cpu(job))
        return CompilerOutcome(left, [f"{n} {kind}: not selected" for kind, n in left.items()])

    def version(self, run: Run) -> str | None:
        """For a compiler that does not print it while compiling."""
        return None


def left_on_cpu(job: Job) -> list[Operator]:
    """The builtin ops of the compiled file."""
    entry_points = read(job.output.read_bytes(), "the compiler's output").signatures.values()
    operators = (op for model in entry_points for op in model.operators)
    return [op for op in operators if not op.name.startswith("CUSTOM")]
