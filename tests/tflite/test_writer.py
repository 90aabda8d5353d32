"""The file as other tools read it."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from npubridge import convert_subgraph
from npubridge.tflite.runtime import Session
from tests.random_graphs import random_graph
from tests.support import (
    Net,
    exact,
    flatbuffer,
    op_counts,
    operators,
    oracle,
    quantized,
    random_feeds,
)

CONVERTERS = {
    "float32": exact,
    "int8": quantized,
    "uint8": lambda model, *target: quantized(model, *target, precision="uint8", io_dtype="uint8"),
    "int16": lambda model, *target: quantized(model, *target, precision="int16"),
}
# The versions in float32, int8 and uint8.
VERSIONS = [
    ("CONV_2D", lambda n, x: n.conv(x, 4, 4), (1, 3, 1)),
    ("CONV_2D", lambda n, x: n.conv(x, 4, 4, group=2), (6, 6, 6)),
    ("DEPTHWISE_CONV_2D", lambda n, x: n.conv(x, 4, 4, k=2, group=4), (1, 3, 1)),
    ("DEPTHWISE_CONV_2D", lambda n, x: n.conv(x, 4, 4, 2, group=4, dilations=[2, 2]), (2, 3, 2)),
    ("TRANSPOSE_CONV", lambda n, x: n.Relu(n.ConvTranspose(x, n.normal(4, 2, 3, 3))), (4, 3, 3)),
    ("FULLY_CONNECTED", lambda n, x: n.MatMul(n.Flatten(x), n.normal(64, 3)), (1, 4, 1)),
    ("FULLY_CONNECTED", lambda n, x: n.MatMul(x, n.normal(4, 3)), (5, 5, 5)),
    ("ADD", lambda n, x: n.Add(x, n.Tanh(x)), (1, 2, 1)),
    ("MUL", lambda n, x: n.Mul(x, x), (1, 2, 1)),
    ("MEAN", lambda n, x: n.GlobalAveragePool(x), (1, 2, 1)),
    ("MAX_POOL_2D", lambda n, x: n.MaxPool(x, kernel_shape=[2, 2]), (1, 2, 1)),
    ("RESIZE_BILINEAR", lambda n, x: n.Resize(x, "", "", [1, 4, 8, 8], mode="linear"), (3, 3, 3)),
    ("RESHAPE", lambda n, x: n.Flatten(x), (1, 1, 1)),
    ("SOFTMAX", lambda n, x: n.Softmax(x, axis=1), (1, 2, 1)),
]


@pytest.mark.parametrize(("name", "build", "versions"), VERSIONS)
def test_lowest_version_that_works(name, build, versions):
    net = Net()
    model = net.model(build(net, net.input(1, 4, 4, 4)))
    written = [
        next(version for op, version, *_ in operators(CONVERTERS[precision](model)) if op == name)
        for precision in ("float32", "int8", "uint8")
    ]
    assert tuple(written) == versions


@pytest.fixture
def model():
    """Names out of alphabetical order, an unused input, and odd-sized weights."""
    net = Net()
    z, a = net.input(1, 3, 5, 5, name="z 图"), net.input(1, 3, 5, 5, name="a")
    net.input(2, name="unused")
    y = net.conv(net.Add(z, a), 3, 7, k=3, name="y")
    return net.model(net.conv(y, 7, 5, name="x"), y, net.Identity(y, name="copy"))


@pytest.mark.parametrize("precision", CONVERTERS)
def test_names_and_order_are_the_sources(model, precision):
    root = flatbuffer(CONVERTERS[precision](model))
    graph, (signature,) = root.subgraphs[0], root.signatureDefs
    for indices, entries, names in (
        (graph.inputs, signature.inputs, ["z 图", "a", "unused"]),
        (graph.outputs, signature.outputs, ["x:0", "y:0", "copy:0"]),
    ):
        assert [graph.tensors[index].name.decode() for index in indices] == names
        assert [(e.name.decode(), e.tensorIndex) for e in entries] == [
            *zip(names, indices, strict=True)
        ]
    assert len({tensor.name for tensor in graph.tensors}) == len(graph.tensors)


def test_inner_names_hold_no_separator():
    net = Net()
    root = flatbuffer(
        exact(net.model(net.Tanh(net.conv(net.input(1, 3, 4, 4), 3, 2, name="a:b,c"))))
    )
    graph = root.subgraphs[0]
    ports = {*graph.inputs, *graph.outputs}
    inner = [tensor.name for index, tensor in enumerate(graph.tensors) if index not in ports]
    assert b"a_b_c" in inner
    assert not set(b"".join(inner)) & set(b":,")


def test_the_steps_of_a_loop_share_their_weights():
    net = Net()
    weights = net.normal(1, 256, 16, scale=0.2), net.normal(1, 256, 64, scale=0.1)
    result = exact(net.model(net.LSTM(net.input(24, 1, 16), *weights, hidden_size=64)))
    assert len(result.tflite) < 200_000


def test_signature_runs(model):
    runner = Interpreter(
        model_content=exact(model, io_layout="source").tflite
    ).get_signature_runner()
    (feed,) = random_feeds(model, 1)
    got = runner(**feed)
    for name, wanted in oracle(model, [feed])[0].items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-5)


@pytest.mark.parametrize("precision", CONVERTERS)
def test_buffers_are_aligned_to_16_bytes(model, precision):
    content = CONVERTERS[precision](model).tflite
    root, start = schema.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    assert (content[4:8], root.Version(), root.Buffers(0).DataLength()) == (b"TFL3", 3, 0)
    offsets = [
        root.Buffers(i).DataAsNumpy().ctypes.data - start for i in range(1, root.BuffersLength())
    ]
    assert len(offsets) > 4
    assert {offset % 16 for offset in offsets} == {0}


def test_new_opcode_and_its_runtime_are_recorded():
    net = Net(20)
    root = flatbuffer(exact(net.model(net.Gelu(net.input(4)))))
    assert [(code.builtinCode, code.deprecatedBuiltinCode) for code in root.operatorCodes] == [
        (150, 127)
    ]
    (entry,) = (each for each in root.metadata if each.name == b"min_runtime_version")
    assert bytes(root.buffers[entry.buffer].data) == b"2.9.0".ljust(16, b"\0")


def test_a_dense_layer_with_a_scale_for_each_channel_asks_for_a_runtime_that_reads_them():
    net = Net()
    root = flatbuffer(quantized(net.model(net.MatMul(net.input(2, 8), net.normal(8, 3)))))
    (entry,) = (each for each in root.metadata if each.name == b"min_runtime_version")
    assert bytes(root.buffers[entry.buffer].data).startswith(b"2.10.0")


@pytest.mark.parametrize(
    ("options", "release"),
    [
        ({"precision": "dynamic", "weight_bits": 4}, "2.20"),
        ({"precision": "int8", "weight_bits": 4}, "2.19"),
        ({"precision": "int16"}, "2.20"),
    ],
)
def test_kernels_that_got_no_version_of_their_own_ask_for_their_runtime(options, release):
    net = Net()
    model = net.model(net.ReduceSum(net.MatMul(net.input(3, 128), net.normal(128, 64)), [0]))
    feeds = random_feeds(model, 4)
    result = convert_subgraph(model, "xnnpack", calibration=feeds, effort="fast", **options)
    assert result.report.min_runtime == release


def converted_samples():
    models = [random_graph(seed) for seed in range(3)]
    return b"".join(convert_subgraph(m, calibration=random_feeds(m, 20)).tflite for m in models)


def test_another_process_writes_the_same_bytes(request):
    """It has other hashes and addresses, on which the order of a set depends."""
    script = (
        "import sys; from tests.tflite.test_writer import converted_samples;"
        "sys.stdout.buffer.write(converted_samples())"
    )
    other = subprocess.run(
        [sys.executable, "-c", script], cwd=request.config.rootpath, capture_output=True, check=True
    )
    assert other.stdout == converted_samples()


@pytest.mark.parametrize(("needed_later", "copies"), [(True, 1), (False, 0)])
def test_builtin_kernels_overwrite_no_tensor_that_is_still_needed(needed_later, copies):
    net = Net()
    x = net.input(4, 6)
    y = net.Add(net.Tanh(x), x)
    outputs = [net.Tanh(net.Softmax(net.Reshape(y, [6, 4]))), net.Abs(y)]
    model = net.model(*(outputs if needed_later else outputs[::-1]))
    result, (feed,) = exact(model), random_feeds(model, 1)
    got = Session(result.tflite, "builtin").run([feed["x"]])
    for value, wanted in zip(got, oracle(model, [feed])[0].values(), strict=True):
        np.testing.assert_allclose(value, wanted, atol=1e-5)
    assert op_counts(result)["SLICE"] == copies
