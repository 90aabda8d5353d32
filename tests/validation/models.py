"""Small source models for the tests of validation and firmware."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

SHAPE = (1, 3, 8, 10)


def build_onnx(nodes, inputs, outputs, weights):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, 1, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnx.shape_inference.infer_shapes(model)


def convolutions(depth):
    """Convolutions conv0, conv1, ... give "features"; a reshape and a dense layer give "scores"."""
    generator = np.random.default_rng(0)
    nodes, weights, last, channels = [], {}, "image", SHAPE[1]
    for i in range(depth):
        spread = (2 / (9 * channels)) ** 0.5
        weights[f"w{i}"] = generator.normal(0, spread, (8, channels, 3, 3)).astype(np.float32)
        result = "features" if i == depth - 1 else f"r{i}"
        nodes += [
            helper.make_node("Conv", [last, f"w{i}"], [f"c{i}"], f"conv{i}", pads=[1] * 4),
            helper.make_node("Relu", [f"c{i}"], [result], f"relu{i}"),
        ]
        last, channels = result, 8
    weights["dense"] = generator.normal(0, 0.3, (8, 5)).astype(np.float32)
    nodes += [
        helper.make_node("MaxPool", [last], ["pooled"], "pool", kernel_shape=SHAPE[2:]),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "dense"], ["scores"], "classify"),
    ]
    return build_onnx(nodes, {"image": SHAPE}, {"features": 1, "scores": 1}, weights)


def integrator():
    """A streaming model: "next" is "total" plus "frame" times "gain", and "level" is its tanh."""
    nodes = [
        helper.make_node("Mul", ["frame", "gain"], ["scaled"]),
        helper.make_node("Add", ["total", "scaled"], ["next"]),
        helper.make_node("Mul", ["next", "small"], ["shrunk"]),
        helper.make_node("Tanh", ["shrunk"], ["level"]),
    ]
    inputs = {"total": (1, 6), "frame": (1, 6), "gain": (1,)}
    return build_onnx(nodes, inputs, {"level": 1, "next": 1}, {"small": np.float32(0.1)})


def frames():
    return {"frame": np.random.default_rng(2).uniform(0, 2, (24, 6)).astype(np.float32)}
