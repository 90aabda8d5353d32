"""The source's own ONNX nodes: the types of their results, and models made of some of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, defs, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.frontend.sweep import TYPES, Sweep
from npubridge.ir.tensor import Shape, Tensor

_INFERENCE_ERRORS = (InferenceError, ValidationError, ValueError, RuntimeError, IndexError)
_WEIGHTS_ARE_NO_INPUTS = 4  # since this IR version


class Protos:
    """The sweep has each tensor of fixed shape. The types of the host's others are kept here."""

    def __init__(self, model: ModelProto, sweep: Sweep) -> None:
        self._model, self._values = model, sweep.values
        self._nodes = {tuple(node.output): node for node in model.graph.node}
        self._declared = {v.name: v.type for v in (*model.graph.value_info, *model.graph.output)}
        self._open: dict[str, TypeProto] = {}
        self._extents = {
            dim.dim_param: extent
            for value in model.graph.input
            if value.name in sweep.inputs
            for dim, extent in zip(
                value.type.tensor_type.shape.dim, sweep.inputs[value.name].shape, strict=False
            )
            if dim.dim_param
        }
        self._element_types = _element_types(model)

    def fixed_results(self, node: Node, cause: str) -> dict[str, Tensor]:
        """Stand-ins for those of a host node's outputs that a .tflite file could read."""
        if node.outputs not in self._nodes:
            raise ConversionError(f"node {node.name!r} has damaged names. Export the model again.")
        outputs = [name for name in node.outputs if name]
        # Shapes that a model declares for standard ops are often those of one traced input.
        if node.body is None and not defs.has(node.op_type, node.domain):
            found = {name: self._declared[name] for name in outputs if name in self._declared}
        elif all(name in self._values or name in self._open for name in node.reads()):
            try:
                inferred = infer_shapes(self.model([node], outputs), strict_mode=True)
            except _INFERENCE_ERRORS as error:
                raise ConversionError(
                    f"node {node.name!r} ({node.op_type}) does not convert: {cause} "
                    f"The host cannot run it either: {error}"
                ) from error
            found = {value.name: value.type for value in inferred.graph.output}
        else:
            found = {}
        self._open |= {name: kind for name, kind in found.items() if kind.WhichOneof("value")}
        return {
            name: Tensor("input", shape, dtype)
            for name, kind in found.items()
            if (shape := self._fixed_shape(kind)) is not None and (dtype := _file_type(kind))
        }

    def model(self, nodes: Sequence[Node], outputs: Sequence[str]) -> ModelProto:
        """The nodes as a model of their own, with folded constants as its weights."""
        made = {name for node in nodes for name in node.outputs}
        read = [*(name for node in nodes for name in node.reads()), *outputs]
        inputs, weights = [], []
        for name in dict.fromkeys(name for name in read if name not in made):
            if (tensor := self._values.get(name)) is not None and tensor.is_constant:
                dtype = element_type(self._element_type(name, tensor))
                weights.append(numpy_helper.from_array(tensor.value.astype(dtype), name))
            else:
                inputs.append(helper.make_value_info(name, self._type(name)))
        results = [ValueInfoProto(name=name, type=self._open.get(name)) for name in outputs]
        # A custom op may have no rule for its output's type.
        inner = [
            helper.make_value_info(name, self._open[name])
            for node in nodes
            for name in node.outputs
            if node.domain and name in self._open and name not in outputs
        ]
        protos = [self._nodes[node.outputs] for node in nodes]
        return ModelProto(
            ir_version=max(self._model.ir_version, _WEIGHTS_ARE_NO_INPUTS),
            opset_import=self._model.opset_import,
            functions=self._model.functions,
            graph=helper.make_graph(protos, "host", inputs, results, weights, value_info=inner),
        )

    def _type(self, name: str) -> TypeProto:
        if (tensor := self._values.get(name)) is not None:
            return helper.make_tensor_type_proto(self._element_type(name, tensor), tensor.shape)
        if name not in self._open:
            raise ConversionError(
                f"tensor {name!r} passes between host segments, and its type is unknown. "
                "Declare the outputs of custom ops in the model's value_info."
            )
        return self._open[name]

    def _element_type(self, name: str, tensor: Tensor) -> int:
        if tensor.dtype != "float32":
            return helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        return self._element_types.get(name) or TensorProto.FLOAT

    def _fixed_shape(self, kind: TypeProto) -> Shape | None:
        shape = tuple(
            dim.dim_value or self._extents.get(dim.dim_param, 0)
            for dim in kind.tensor_type.shape.dim
        )
        return shape if kind.tensor_type.HasField("shape") and min(shape, default=1) > 0 else None


def _file_type(kind: TypeProto) -> str | None:
    name = element_type(kind.tensor_type.elem_type).name if kind.tensor_type.elem_type else ""
    return "float32" if name in ("float16", "float64") else name if name in TYPES else None


def _element_types(model: ModelProto) -> Mapping[str, int]:
    """The sweep takes floats of every width for float32, but the host's ops tell them apart."""
    with suppress(*_INFERENCE_ERRORS):
        model = infer_shapes(model)
    graph = model.graph
    return {weight.name: weight.data_type for weight in graph.initializer} | {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
