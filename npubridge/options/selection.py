"""Which ops the user's patterns mean, and the precision that each op starts with."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ai_edge_litert.schema_py_generated import BuiltinOperator

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.ops import encode
from npubridge.ir.tensor import Scheme, Tensor
from npubridge.options import Options
from npubridge.quantize.exactness import EXACT
from npubridge.targets.kernels import FLOAT

_OPERATORS = {name for name in vars(BuiltinOperator) if name.isupper()}
# A target may rewrite these ops into others, so their TFLite names also count before lowering.
_NAMED_EARLY = ("gelu", "hard_swish", "softmax", "dense", "matmul", "leaky_relu", "tanh")


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


@dataclass(frozen=True)
class Selector:
    """Matches node names, source op types, module paths and TFLite op names, or globs of these."""

    nodes: Mapping[str, Node]

    def selects(self, patterns: Collection[str], sources: Sequence[str], operator: str) -> bool:
        nodes = [self.nodes[name] for name in sources if name in self.nodes]
        names = [*sources, *(name for node in nodes for name in (node.op_type, *node.modules))]
        # A glob such as "*" or "C*" is meant for the model's own names.
        return any(each == operator or _matches(each, names) for each in patterns)

    def check(self, options: Options) -> None:
        for argument in ("cpu", "keep_float", "op_precision"):
            given = [each for each in getattr(options, argument) if each not in _OPERATORS]
            if unknown := [each for each in given if not self.selects([each], [*self.nodes], "")]:
                raise ConversionError(
                    f"`{argument}` names {unknown}, which is no node, op type or module of the "
                    "model, and no TFLite op. `npubridge check` lists the nodes."
                )
        runs = {*options.target.precisions, FLOAT}
        if lacking := sorted(set(options.op_precision.values()) - runs):
            raise ConversionError(
                f"{options.target.name} does not run {lacking[0]}. "
                f"Choose from {sorted(runs)} in `op_precision`."
            )

    def apply(self, ops: Iterable[Tensor], options: Options, *, lowered: bool = False) -> None:
        """Give the chosen ops their schemes. The last pattern that matches wins, then keep_float.

        Once the program is lowered, only TFLite's op names can match anything new.
        """
        given = [*options.op_precision.items(), *((each, FLOAT) for each in options.keep_float)]
        for op in ops if given else ():
            if op.op == "pin" or op.scheme is EXACT:
                continue
            operator = encode(op).name if lowered or op.op in _NAMED_EARLY else ""
            for pattern, precision in reversed(given):
                if self.selects([pattern], op.sources, operator):
                    if not lowered or pattern == operator:
                        op.scheme = Scheme(precision)
                    break
