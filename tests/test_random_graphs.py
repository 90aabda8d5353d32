"""Random graphs, with random options, against ONNX Runtime.

For a long run, name the seeds: NPUBRIDGE_SEEDS=0:5000 pytest tests/test_random_graphs.py
"""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npubridge import convert_subgraph, get_target
from npubridge.tflite.runtime import Session
from tests.random_graphs import random_special_graph
from tests.special_values import assert_stays_finite, runner
from tests.support import assert_acyclic, assert_rewritten_graph_agrees, highest_rank, oracle, snr

SEEDS = range(*map(int, os.environ.get("NPUBRIDGE_SEEDS", "0:100").split(":")))
ONCE_FAILED = (470, 663, 792, 797, 947, 1976)
TARGETS = ["xnnpack"] * 3 + ["apu", "apu-legacy", "edgetpu"]
TARGETS += ["ethos-u", "ethos-u55", "ethos-u65", "ethos-u85"]
# Rewrites add roundings, and joined tensors share a scale. A wrong axis costs all of the signal.
ALLOWANCE_DB = 14
ENOUGH_DB = 20
MASKED = 1000  # a tensor with larger values holds a mask, and nobody would round it over its range


def random_options(seed, model):
    pick = random.Random(f"options {seed}").choice
    target = pick(TARGETS)
    precisions = [each for each in get_target(target).precisions if each != "dynamic"]
    precision = pick(["int8", "mixed", *precisions])
    # The Edge TPU's compiler is too old for a cast to float16.
    halves = [] if target == "edgetpu" else ["float16"]
    integers = [] if "float" in precision else ["int8", "uint8"]
    nodes = [pick(model.graph.node) for _ in range(pick([0, 0, 0, 1, 2]))]
    return {
        "target": target,
        "precision": precision,
        "op_precision": {pick([n.name, n.op_type]): pick(["float32", *precisions]) for n in nodes},
        "io_layout": pick(["source", "nhwc"]),
        "io_dtype": pick(["float32", "float32", *halves, *integers * 2]),
        "effort": pick(["fast"] * 17 + ["balanced"] * 2 + ["best"]),
    }


def snr_by_output(wanted, got):
    return {name: snr([w[name] for w in wanted], [g[name] for g in got]) for name in wanted[0]}


def rounded_everywhere(model, calibration, feeds):
    """ONNX Runtime's outputs when each tensor is rounded to 8 bits over its calibrated range."""
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    graph = probe.graph
    given = {output.name for output in graph.output}
    inner = [name for node in graph.node for name in node.output if name not in given]
    graph.output.extend(map(helper.make_empty_tensor_value_info, inner))
    seen = [a | b for a, b in zip(calibration, oracle(probe, calibration), strict=True)]
    # TFLite's average pool keeps the scale of its input.
    pooled = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "AveragePool"}
    for node in graph.node:
        node.input[:] = [f"{name}~" if name in seen[0] else name for name in node.input]
    for name in seen[0]:
        own, wide = (np.array([each[k] for each in seen]) for k in (name, pooled.get(name, name)))
        if own.dtype != np.float32 or not (np.abs(own) < MASKED).all():
            graph.node.append(helper.make_node("Identity", [name], [f"{name}~"]))
            continue
        step = np.ptp([0, wide.min(), wide.max()]) / 255 or 1
        # A tensor that was positive stays so, or a logarithm or a division would have no value.
        low = own.min() if own.min() > 0 else min(own.min(), 0)
        for suffix, value in (("/", step), ("<", low), (">", max(own.max(), 0))):
            graph.initializer.append(numpy_helper.from_array(np.float32(value), name + suffix))
        for op, inputs, output in [
            ("Div", ["", "/"], "#"),
            ("Round", ["#"], "##"),
            ("Mul", ["##", "/"], "###"),
            ("Clip", ["###", "<", ">"], "~"),
        ]:
            graph.node.append(helper.make_node(op, [name + i for i in inputs], [name + output]))
    del graph.output[:]
    graph.output.extend(helper.make_empty_tensor_value_info(f"{name}~") for name in given)
    return [{name[:-1]: value for name, value in each.items()} for each in oracle(probe, feeds)]


def check_values(result, model, options, calibration, fresh):
    wanted = oracle(model, fresh)
    floors = dict.fromkeys(wanted[0], 80)
    if calibration or has_scales(model):
        plain = snr_by_output(wanted, rounded_everywhere(model, calibration or fresh, fresh))
        floors = {name: min(ENOUGH_DB, db - ALLOWANCE_DB) for name, db in plain.items()}
    elif "float16" in (options["io_dtype"], *precisions_of(options)):
        floors = dict.fromkeys(floors, 35)
    for kernels, run in (("xnnpack", result.run), ("builtin", runner(result, "builtin"))):
        got = [run(feed) for feed in fresh]
        assert list(got[0]) == list(wanted[0])
        for name, db in snr_by_output(wanted, got).items():
            assert db > floors[name], f"{name} with {kernels}: {db:.1f} < {floors[name]:.1f} dB"


def check_structure(result, options):
    report = result.report
    assert_acyclic(report)
    assert all(op.reason and op.remedy for op in report.cpu_ops)
    assert highest_rank(result) <= 4
    if options["target"] == "xnnpack":
        predicted = {index for index, op in enumerate(report.ops) if op.device == "npu"}
        differing = predicted ^ Session(result.tflite).delegated()
        assert not differing, [(report.ops[i].op, report.ops[i].device) for i in differing]


def precisions_of(options):
    return {options["precision"], *options["op_precision"].values()}


def has_scales(model):
    return any(node.op_type == "QuantizeLinear" for node in model.graph.node)


# A float16 port makes minus infinity of a mask's vast values.
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("seed", sorted({*SEEDS, *ONCE_FAILED}))
def test_random_graph(seed):
    model, net = random_special_graph(seed)
    options = random_options(seed, model)
    if not net.draws:
        assert_rewritten_graph_agrees(model, **options)
    is_integer = not precisions_of(options) <= {"float32", "float16"}
    calibration, fresh = net.feeds(24) if is_integer else None, net.feeds(6, seed=2)
    result = convert_subgraph(model, calibration=calibration, **options)
    check_values(result, model, options, calibration, fresh)
    assert_stays_finite(result, model, fresh[0])
    check_structure(result, options)
