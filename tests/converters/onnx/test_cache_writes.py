"""Writing rows of a cache at run-time positions, however the source spells it."""

from collections import Counter

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import parser

from npubridge import ConversionError, convert_subgraph
from npubridge.ir.builder import Builder
from npubridge.ir.gradients import backward
from npubridge.ir.ops import evaluate
from npubridge.ir.tensor import Tensor
from tests.support import OP_NAMES, oracle, snr

EXTENT = 24
RUN = "first = Gather(p, zeros)  start = Max(first, zeros)  q = Add(start, counting)"
TRANSPOSED = """column = Unsqueeze(q, ones)
    old = Transpose<perm=[2,0,1,3]>(cache)  rows = Transpose<perm=[2,0,1,3]>(new)
    written = ScatterND(old, column, rows)  next = Transpose<perm=[1,2,0,3]>(written)"""
ELEMENTS = """along = Reshape(q, line)  size = Shape(new)  all = Expand(along, size)
    next = ScatterElements<axis=2>(cache, all, new)"""
COORDINATES = """along = Reshape(q, line)  last = Expand(along, grid)
    all = Concat<axis=3>(heads, last)  next = ScatterND(cache, all, new)"""
BOUNDS = "start = Gather(p, zeros)  stop = Add(start, count)"
RUNS = {
    "index_copy": f"{RUN} {TRANSPOSED}",
    "scatter": f"{RUN} {ELEMENTS}",
    "coordinates": f"{RUN} {COORDINATES}",
    "TensorScatter": "start = Gather(p, zeros)  next = TensorScatter(cache, new, start)",
    "slice assignment": f"{BOUNDS}  q = Slice(every, start, stop) {TRANSPOSED}",
    "concat and slice": f"""{BOUNDS}  head = Slice(cache, zeros, start, twos)
        tail = Slice(cache, stop, far, twos)  next = Concat<axis=2>(head, new, tail)""",
}


def model_of(body, count):
    def listed(values):
        return "{" + ",".join(map(str, np.ravel(values))) + "}"

    heads = [(0, head) for head in range(3) for _ in range(count)]
    return parser.parse_model(f"""<ir_version: 10, opset_import: ["": 24]>
        step (float[1,3,{EXTENT},4] cache, float[1,3,{count},4] new, int64[{count}] p)
          => (float[1,3,{EXTENT},4] next)
        <int64[1] zeros = {{0}}, int64[1] ones = {{1}}, int64[1] twos = {{2}},
         int64[1] far = {{999}}, int64[1] count = {{{count}}}, int64[4] line = {{1,1,-1,1}},
         int64[4] grid = {{1,3,{count},1}}, int64[1,3,{count},2] heads = {listed(heads)},
         int64[{count}] counting = {listed(range(count))},
         int64[{EXTENT}] every = {listed(range(EXTENT))}> {{ {body} }}""")


def feeds_at(places):
    random = np.random.default_rng(0)
    return [
        {
            "cache": random.uniform(-1, 1, (1, 3, EXTENT, 4)).astype(np.float32),
            "new": random.uniform(-1, 1, (1, 3, len(each), 4)).astype(np.float32),
            "p": np.array(each),
        }
        for each in places
    ]


def exact_ops(model, feeds, target):
    result = convert_subgraph(model, target, precision="float32")
    for feed, wanted in zip(feeds, oracle(model, feeds), strict=True):
        np.testing.assert_array_equal(result.run(feed)["next"], wanted["next"])
    file = schema.ModelT.InitFromPackedBuf(result.tflite, 0)
    codes = (file.operatorCodes[op.opcodeIndex].builtinCode for op in file.subgraphs[0].operators)
    return Counter(OP_NAMES[code] for code in codes)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("spelling", RUNS)
def test_a_run_is_one_update(spelling, count):
    model = model_of(RUNS[spelling], count)
    feeds = feeds_at(range(start, start + count) for start in (0, 7, EXTENT - count))
    ops = exact_ops(model, feeds, "xnnpack")
    assert ops["DYNAMIC_UPDATE_SLICE"] == 1
    assert not ops["GATHER"] + ops["TRANSPOSE"]
    ops = exact_ops(model, feeds, "apu")
    assert (ops["DYNAMIC_UPDATE_SLICE"], ops["BATCH_MATMUL"]) == (0, count > 1)


@pytest.mark.parametrize("target", ["xnnpack", "apu"])
@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize("body", [TRANSPOSED, ELEMENTS, COORDINATES])
def test_any_places_are_written_exactly(body, count, target):
    scattered = np.random.default_rng(0).permutation(EXTENT)[:count]
    feeds = feeds_at([scattered, scattered - EXTENT, [*scattered[:-1], scattered[0]]])
    assert exact_ops(model_of(f"q = Identity(p) {body}", count), feeds, target)["TRANSPOSE"] == 0


def test_a_run_that_starts_below_zero_wraps_round():
    model = model_of(f"first = Gather(p, zeros)  q = Add(first, counting) {TRANSPOSED}", 4)
    assert exact_ops(model, feeds_at([range(-2, 2)]), "xnnpack")["DYNAMIC_UPDATE_SLICE"] == 4


def test_a_splice_that_changes_the_length_is_refused():
    body = RUNS["concat and slice"].replace("Add(start, count)", "Add(start, ones)")
    with pytest.raises(ConversionError, match="only known at run time"):
        convert_subgraph(model_of(body, 2), "xnnpack", precision="float32")


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(
    ("target", "precision"),
    [("apu", "int8"), ("apu", "int16"), ("ethos-u85", "int8"), ("xnnpack", "int8")],
)
def test_untouched_rows_keep_their_integers(target, precision, count):
    model = model_of(RUNS["TensorScatter"], count)
    feeds = feeds_at(range(start, start + count) for start in range(10))
    result = convert_subgraph(
        model,
        target,
        precision=precision,
        calibration=feeds,
        state={"cache": "next"},
        effort="fast",
    )
    assert target == "xnnpack" or result.report.subgraphs == 1
    first = result.run(feeds[0])["next"]
    assert snr(oracle(model, feeds[:1])[0]["next"], first) > 40
    second = result.run({**feeds[9], "cache": first})["next"]
    untouched = np.setdiff1d(np.arange(EXTENT), feeds[9]["p"])
    np.testing.assert_array_equal(second[:, :, untouched], first[:, :, untouched])


@pytest.mark.parametrize(
    ("name", "places"),
    [("update_slice", np.int32([1, 0])), ("blend", np.array([[False], [True], [False]]))],
)
def test_each_gradient_goes_where_its_value_came_from(name, places):
    values = [np.ones((3, 2), np.float32), np.ones((1, 2), np.float32), places]
    op = Builder().op(name, *(Tensor("input", each.shape, each.dtype.name) for each in values))
    result, gradient = evaluate(name, values, {}, "float32"), np.float32([[1, 2], [3, 4], [5, 6]])
    assert backward(op, 0, values, result, gradient).tolist() == [[1, 2], [0, 0], [5, 6]]
    assert backward(op, 1, values, result, gradient).tolist() == [[3, 4]]
