"""Running a file in LiteRT."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from npubridge.errors import ConversionError
from npubridge.ir.tensor import Array
from npubridge.tflite.model import FileModel

Backend = Literal["xnnpack", "in order", "builtin", "reference"]
_RESOLVERS = {
    # XNNPACK without reordering, so that a graph with many taps frees each tensor early.
    "in order": OpResolverType.AUTO,
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
_NO_KERNEL = "Cut the graph before this node, or export it with float or int32 operands."
_BAD_INDEX = (
    "An index is negative or too large for its table. A quantized embedding does not count "
    "negative ids from the end: add the number of rows to them, or name the node in `keep_float`."
)


class Session:
    """One loaded file. Inputs and outputs go by position, in the file's own types."""

    def __init__(
        self,
        content: bytes,
        backend: Backend = "xnnpack",
        model: FileModel | None = None,
        signature: str | None = None,
    ) -> None:
        """`model` lets a failure name its source node."""
        self._model = model
        with self._explained():
            self._interpreter = Interpreter(
                model_content=content,
                num_threads=1,
                experimental_op_resolver_type=_RESOLVERS[backend],
                experimental_disable_delegate_clustering=backend == "in order",
            )
            self._interpreter.allocate_tensors()
        # The wrapper's own details copy every scale, which is slow with many outputs.
        self._native, self._subgraph = self._interpreter._interpreter, 0
        self._inputs = [int(index) for index in self._native.InputIndices()]
        self._outputs = [int(index) for index in self._native.OutputIndices()]
        self._key: str | None = None
        self.input_aliases: dict[str, str] = {}  # the tensor behind each name in the signature
        if signature is not None:
            self.select(signature)

    @property
    def signatures(self) -> list[str]:
        return list(self._native.GetSignatureDefs())

    def select(self, signature: str) -> None:
        """Run this entry point from now on. The writer numbers its ports in their order."""
        if signature == self._key:
            return
        ports = self._native.GetSignatureDefs()[signature]
        self._key, self._subgraph = signature, self._native.GetSubgraphIndexFromSignature(signature)
        self._inputs, self._outputs = (sorted(ports[k].values()) for k in ("inputs", "outputs"))
        self.input_aliases = {
            alias: self._native.TensorName(index, self._subgraph)
            for alias, index in ports["inputs"].items()
        }
        with self._explained():
            self._native.AllocateTensors(self._subgraph)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """One run, as on a newly loaded file: an LSTM's own state starts from zero."""
        self._native.ResetVariableTensors()
        for index, value in zip(self._inputs, inputs, strict=True):
            self._native.SetTensor(index, value, self._subgraph)
        with self._explained():
            self._native.Invoke(self._subgraph)
        return [self._native.GetTensor(index, self._subgraph) for index in self._outputs]

    def delegated(self) -> set[int]:
        """The indices of the operators that XNNPACK took."""
        nodes = self._interpreter._get_ops_details()
        producers = {int(tensor): node for node in nodes for tensor in node["outputs"]}
        executed, pending = set(), list(self._outputs)
        while pending:
            node = producers.get(int(pending.pop()))
            if node is not None and node["index"] not in executed:
                executed.add(node["index"])
                pending.extend(node["inputs"])
        return {node["index"] for node in nodes if node["op_name"] != "DELEGATE"} - executed

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            text, where = " ".join(str(error).split()), ""
            found = re.search(r"Node number (\d+)", text)
            if found and self._model and int(found[1]) < len(self._model.operators):
                operator = self._model.operators[int(found[1])]
                types = ", ".join(tensor.dtype for tensor in operator.inputs)
                where = f" at node {'+'.join(operator.sources)!r} ({operator.name} of {types})"
            fix = _BAD_INDEX if "gather index out of bounds" in text else _NO_KERNEL
            raise ConversionError(f"LiteRT cannot run the model{where}: {text} {fix}") from error
