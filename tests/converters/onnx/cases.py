"""Small ONNX models, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers import read_model
from npubridge.frontend.translate import Cut, translate
from npubridge.tflite.runtime import Session

onnxruntime.set_default_logger_severity(4)
# A mix-up of axes shows as a wrong shape in the first, and only as wrong values in the second.
IMAGES = [(2, 6, 5, 7), (4, 4, 4, 4)]


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def one_op(op_type, *operands, live=1, outputs=1, opset=21, domain="", **attributes):
    """A model and its feeds. The first `live` operands are inputs; None omits an operand."""
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(operands) if x is not None}
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(operands)]
    feeds = {name: arrays.pop(name) for name in names[:live] if name}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "the_node", domain=domain, **attributes)],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def parsed(text, opset=21, **weights):
    """A model from ONNX's text format, without its header."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def translated(model):
    return translate(read_model(model), Cut())


def op_names(model):
    return [op.op for op in translated(model).ops()]


def converted(model):
    return convert_subgraph(model, "xnnpack", precision="float32")


def run_file(model, feeds):
    """The outputs of the written float32 file, in LiteRT."""
    result = converted(model)
    return Session(result.tflite).run([feeds[port.name] for port in result.report.inputs])


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(model, feeds, atol=2e-5):
    for got, wanted in zip(run_file(model, feeds), run_onnxruntime(model, feeds), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 1e-4, atol)


def assert_op(*arguments, **keywords):
    assert_same(*one_op(*arguments, **keywords))


def assert_refused(cause, *arguments, **keywords):
    with pytest.raises(ConversionError, match=f"(?s)the_node.*{cause}"):
        converted(one_op(*arguments, **keywords)[0])
