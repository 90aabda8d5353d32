"""What a conversion works on: one program that holds the graphs of all signatures side by side."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from npubridge.errors import ConversionError
from npubridge.execute.samples import Feed, Sample
from npubridge.frontend.graph import Graph, Node
from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.layout.boundary import Port
from npubridge.options import Options
from npubridge.options.selection import Selector
from npubridge.targets.kernels import Kernels


@dataclass(frozen=True, eq=False)
class Entry:
    """One signature."""

    key: str | None  # None if the user named none
    prefix: str  # of its inputs' and outputs' names in the module's program and samples
    graph: Graph
    options: Options
    source: Program  # as translated, which no rule has touched
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    notes: list[str]
    is_guide: bool = False  # it is not written, and its samples alone judge and fit the weights

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.nodes}

    @property
    def selector(self) -> Selector:
        return Selector(self.nodes)

    @property
    def batch_size(self) -> int:
        data = [port for port in self.inputs.values() if not port.state] or self.inputs.values()
        return min((port.source_shape[:1] or (1,))[0] for port in data)

    @property
    def has_state(self) -> bool:
        return any(port.state for port in self.inputs.values())

    def ops(self, program: Program) -> list[Tensor]:
        return program.ops(self.prefix + name for name in self.inputs)

    def by_source(self, feed: Feed) -> dict[str, Array]:
        """What the source gives, by numpy. Names and layouts are those of the module."""
        given = {
            name: port.from_file(feed[self.prefix + name]) for name, port in self.inputs.items()
        }
        results = interpret(self.source, given)
        return {
            self.prefix + name: port.to_file(results[name]) for name, port in self.outputs.items()
        }


@dataclass(frozen=True)
class Module:
    entries: tuple[Entry, ...]
    options: Options  # what holds for the whole file
    program: Program  # fused and laid out, with norms and attention not yet taken apart
    kernels: Kernels
    fusions: Journal
    notes: list[str]

    @property
    def written(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if not entry.is_guide)

    def guiding(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Those of the guide, if there is one."""
        guides = [entry.prefix for entry in self.entries if entry.is_guide]
        return [each for each in samples if each.signature in guides] if guides else samples

    def without_guide(
        self, samples: Sequence[Sample], but: Collection[Sample] = ()
    ) -> list[Sample]:
        written = [entry.prefix for entry in self.written]
        return [each for each in samples if each.signature in written or each in but]

    @cached_property
    def inputs(self) -> dict[str, Port]:
        return {e.prefix + name: port for e in self.entries for name, port in e.inputs.items()}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        return {e.prefix + name: port for e in self.entries for name, port in e.outputs.items()}

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return {name: node for entry in self.entries for name, node in entry.nodes.items()}

    def states(self, program: Program) -> list[list[Tensor]]:
        """The sides of each state, in all the signatures that name it."""
        sides, outputs = defaultdict[str, list[Tensor]](list), program.outputs
        for entry in self.entries:
            for name, port in entry.inputs.items():
                if port.state:
                    sides[name] += (
                        program.inputs[entry.prefix + name],
                        outputs[entry.prefix + port.state],
                    )
        for taker, giver in self.handovers.items():
            sides[self.inputs[taker].name] += program.inputs[taker], outputs[giver]
        return list(sides.values())

    @cached_property
    def handovers(self) -> dict[str, str]:
        """Integer inputs that another signature gives under the same name, as an encoder does."""
        givers = {
            (port.name, port.dtype, port.source_shape): name
            for name, port in self.outputs.items()
            if port.dtype in QUANTIZED and port.source_dtype == "float32"
        }
        return {
            name: givers[key]
            for name, port in self.inputs.items()
            if not port.state and (key := (port.name, port.dtype, port.source_shape)) in givers
        }


def check_shared_states(entries: Sequence[Entry]) -> None:
    """A device passes a state's bytes from one signature to another."""
    first: dict[str, tuple[Entry, Port]] = {}
    for entry in entries:
        for name, port in entry.inputs.items():
            other, known = first.setdefault(name, (entry, port)) if port.state else (entry, port)
            forms = [
                f"{p.dtype} {list(p.source_shape)}{' in NHWC' * p.nhwc}" for p in (known, port)
            ]
            if forms[0] != forms[1]:
                raise ConversionError(
                    f"the state {name!r} is {forms[0]} in the signature {other.key!r}, but "
                    f"{forms[1]} in {entry.key!r}. Give it one shape, or a name of its own in each."
                )
