"""Small ONNX models, their conversion, and its comparison with ONNX Runtime."""

from collections import Counter
from graphlib import TopologicalSorter

import numpy as np
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper

from npubridge import convert_subgraph
from npubridge.api import make_jobs
from npubridge.ir.interpret import interpret
from npubridge.pipeline.prepare import prepare, translated
from npubridge.tune.choices import FormChoices
from npubridge.tune.forms import lowered

onnxruntime.set_default_logger_severity(4)
OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class Net:
    """Builds a model: `net.Relu(x)` adds a node and returns its output's name.

    Operands that are not names become initializers: lists as int64, and numbers as float32.
    """

    def __init__(self, opset=17, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.shapes, self.nodes, self.weights = {}, [], []

    def input(self, *shape, name=None):
        name = name or f"x{len(self.shapes) or ''}"
        self.shapes[name] = shape
        return name

    def normal(self, *shape, scale=1.0):
        return (scale * self.random.normal(size=shape)).astype(np.float32)

    def conv(self, x, inputs, outputs, k=1, s=1, p=0, group=1, bias=True, **attributes):
        kernel = (k, k) if isinstance(k, int) else k
        fan_in = inputs // group * np.prod(kernel)
        operands = [self.normal(outputs, inputs // group, *kernel, scale=fan_in**-0.5)]
        operands += [self.normal(outputs, scale=0.3)] * bias
        if "auto_pad" not in attributes:
            attributes["pads"] = [p] * 2 * len(kernel) if isinstance(p, int) else p
        return self.Conv(x, *operands, strides=[s] * len(kernel), group=group, **attributes)

    def __getattr__(self, op_type):
        def add(*operands, name=None, outputs=1, **attributes):
            name = name or f"{op_type}_{len(self.nodes)}"
            results = [f"{name}:{i}" for i in range(outputs)]
            inputs = [each if isinstance(each, str) else self._weight(each) for each in operands]
            self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _weight(self, value):
        dtype = (
            np.int64
            if isinstance(value, list)
            else np.float32
            if type(value) in (int, float)
            else None
        )
        self.weights.append(
            numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.weights)}")
        )
        return self.weights[-1].name

    def model(self, *outputs):
        inputs = [helper.make_tensor_value_info(n, 1, shape) for n, shape in self.shapes.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.weights)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def random_feeds(model, count, seed=1):
    random = np.random.default_rng(seed)
    shapes = {
        x.name: [d.dim_value or 1 for d in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    return [
        {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def oracle(model, feeds):
    """ONNX Runtime's outputs for each feed, by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False  # it trusts inferred shapes, which are wrong for some pools
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def snr(wanted, got):
    wanted, got = np.asarray(wanted, float), np.asarray(got, float)
    assert wanted.shape == got.shape
    return 10 * np.log10(
        (np.square(wanted).sum() + 1e-30) / (np.square(wanted - got).sum() + 1e-45)
    )


def worst_snr(result, model, feeds):
    wanted, got = oracle(model, feeds), [result.run(feed) for feed in feeds]
    assert list(got[0]) == list(wanted[0])
    return min(snr([w[name] for w in wanted], [g[name] for g in got]) for name in wanted[0])


def exact(model, target="xnnpack", **options):
    """The float32 conversion with NHWC inputs and outputs, checked against ONNX Runtime."""
    result = convert_subgraph(
        model, target, **{"precision": "float32", "io_layout": "nhwc", **options}
    )
    assert worst_snr(result, model, random_feeds(model, 2)) > 90
    return result


def quantized(model, target="xnnpack", floor=25, feeds=None, fresh=None, **options):
    """The integer conversion with NHWC int8 inputs and outputs, checked likewise.

    Unless `fresh` feeds are given, the last fifth is kept from calibration and gives the score.
    """
    feeds = feeds or random_feeds(model, min(250, max(3, 300_000 // _input_size(model))))
    if fresh is None:
        feeds, fresh = feeds[: -len(feeds) // 5], feeds[-len(feeds) // 5 :]
    defaults = {"io_layout": "nhwc", "io_dtype": "int8", "effort": "fast"}
    result = convert_subgraph(model, target, calibration=feeds, **{**defaults, **options})
    score = worst_snr(result, model, fresh)
    assert score > floor, score
    return result


def _input_size(model):
    return sum(value.size for value in random_feeds(model, 1)[0].values())


def flatbuffer(result):
    return schema.ModelT.InitFromPackedBuf(bytearray(result.tflite), 0)


def operators(result):
    """(name, version, input tensors, output tensors) of each operator, read from the file."""
    root = flatbuffer(result)
    graph = root.subgraphs[0]
    return [
        (
            OP_NAMES[root.operatorCodes[op.opcodeIndex].builtinCode],
            root.operatorCodes[op.opcodeIndex].version,
            [graph.tensors[index] for index in op.inputs],
            [graph.tensors[index] for index in op.outputs],
        )
        for op in graph.operators
    ]


def op_counts(result):
    return Counter(name for name, *_ in operators(result))


def fired(result):
    """How often each fusion and rewrite fired."""
    return Counter({r.name: r.count for r in (*result.report.fusions, *result.report.rewrites)})


def assert_acyclic(report):
    """With each subgraph taken as one node, the operators still have an order to run in."""
    nodes = [i if op.subgraph is None else f"npu {op.subgraph}" for i, op in enumerate(report.ops)]
    sorter = TopologicalSorter()
    for node, op in zip(nodes, report.ops, strict=True):
        sorter.add(node, *{nodes[index] for index in op.reads} - {node})
    assert len(list(sorter.static_order())) == len(set(nodes))


def on_npu(model, target, **options):
    """The integer conversion, which must be one subgraph with nothing left on the CPU."""
    result = quantized(model, target, strict=True, **options)
    assert result.report.subgraphs == 1
    return result


def highest_rank(result):
    """Among operators that compute or move data, as a reshape or a cast at a port does not."""
    skipped = ("RESHAPE", "QUANTIZE", "DEQUANTIZE", "CAST")
    tensors = [
        t for name, _, ins, outs in operators(result) if name not in skipped for t in ins + outs
    ]
    return max((len(tensor.shape) for tensor in tensors), default=0)


def prepared(model, target="apu", **options):
    """The module, and its form before any search."""
    module = prepare(translated(make_jobs(graph=model, target=target, **options)))
    return module, lowered(module, module.program, FormChoices())


def assert_rewritten_graph_agrees(model, **options):
    """The graph after all rules, run in float, where no rounding can hide a wrong one."""
    (feed,) = random_feeds(model, 1)
    module, made = prepared(model, **options)
    got = interpret(made.program, {n: port.to_file(feed[n]) for n, port in module.inputs.items()})
    floor = 15 if any(rule.approximate for rule in made.rewrites.counts) else 70
    for name, wanted in oracle(model, [feed])[0].items():
        assert snr(wanted, module.outputs[name].from_file(got[name])) > floor
