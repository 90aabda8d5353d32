"""Bad models get a ConversionError that names the cause.

For a long run of mutants, name the seeds: NPUBRIDGE_SEEDS=0:5000 pytest -k mutants
"""

import copy
import os
import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npubridge import limits
from npubridge.errors import ConversionError
from tests.converters.onnx.cases import converted, floats, ints, parsed

# One graph that passes through most families of converters.
MANY_OPS = """g (float[1,4,6,6] x) => (y, z) {
    a = Conv <pads = [1, 1, 1, 1], group = 2, strides = [1, 1]> (x, w, bias)
    q = QuantizeLinear(a, step, zero)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (q)
    d = DequantizeLinear <axis = 1> (p, step, zero)
    t = ConvTranspose <strides = [2, 2], output_padding = [1, 1]> (d, w)
    r = Resize <mode = "linear", antialias = 1> (t, "", scales)
    n = GroupNormalization <num_groups = 2> (r, pair, pair)
    e = Pad <mode = "reflect"> (n, pads)
    v = AveragePool <kernel_shape = [3, 3], dilations = [2, 1]> (e)
    s = Slice(v, one, three, three, one)
    f = Reshape(s, rows)
    all, h = GRU <hidden_size = 2> (f, gates, gates)
    m = Einsum <equation = "abc,adc->abd"> (f, f)
    g = Gather <axis = 0> (m, one)
    shape = Shape(g)
    ones = ConstantOfShape <value = float[1] {1}> (shape)
    tiled = Tile(ones, shape)
    k = ReduceMean <keepdims = 0> (tiled)
    y = local.Scaled <factor = 2.0> (g, k)
    z = If(truth) <
        then_branch = yes () => (float[1,1,2] o) { o = Softmax <axis = -1> (h) },
        else_branch = no () => (float[1,1,2] o) { o = Neg(h) }
    >
}
<domain: "local", opset_import: ["" : 21]>
Scaled <factor> (x, k) => (y) { c = Constant <value_float: float = @factor> () y = Sum(x, k, c) }
"""
SEEDS = range(*map(int, os.environ.get("NPUBRIDGE_SEEDS", "0:80").split(":")))
OP_TYPES = sorted(schema.name for schema in onnx.defs.get_all_schemas())
EXTREMES = [0, 1, -1, 2, -2, 3, 7, 10**5, 2**31, 10**15, 2**63 - 1, -(2**63)]


def many_ops():
    return parsed(
        MANY_OPS,
        w=floats(4, 2, 3, 3),
        bias=floats(4),
        step=np.float32(0.1),
        zero=np.int8(1),
        scales=np.float32([1, 1, 0.75, 0.5]),
        pair=floats(2),
        pads=ints(0, 0, 1, 1, 0, 0, 0, 1),
        one=ints(1),
        three=ints(3),
        rows=ints(-1, 1, 2),
        gates=floats(1, 6, 2),
        truth=True,
    )


def add(**weights):
    return parsed("g (float[3] x) => (y) { y = Add(x, w) }", **weights)


def assert_refused(model, cause):
    with pytest.raises(ConversionError, match=cause):
        converted(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (add(w=floats(3)).SerializeToString()[:40], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12ab\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
        (pickle.dumps({"weights": [1.0]}), "pickle"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"Some notes on the model.", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_onnx_model(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert_refused(tmp_path / "model.onnx", f"model.onnx.*{cause}")


def test_paths_that_are_no_file(tmp_path):
    assert_refused(tmp_path / "absent.onnx", "absent.onnx does not exist")
    os.mkfifo(tmp_path / "pipe.onnx")
    assert_refused(tmp_path / "pipe.onnx", "not a regular file")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    model = add(w=floats(3))
    del model.opset_import[1:]
    content = model.SerializeToString()
    for length in range(len(content)):
        (tmp_path / "model.onnx").write_bytes(content[:length])
        assert_refused(tmp_path / "model.onnx", "again")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing"),
        ("y = Relu(x) y = Neg(x)", "defined twice"),
        ("y = Add(x, longer)", "do not broadcast"),
        ("y = Add(x, broken)", "'broken' holds NaN"),
        ("a = Odd(x) y = Odder(a)", r"(?s)2 of the model's nodes.*Odd\b.*Odder"),
    ],
)
def test_inconsistent_graphs(body, cause):
    weights = {"longer": floats(4), "broken": np.float32([1, np.nan, 1])}
    assert_refused(parsed(f"g (float[3] x) => (y) {{ {body} }}", **weights), cause)


@pytest.mark.parametrize(
    ("shape", "body", "values", "cause"),
    [
        ([3], "c = ConstantOfShape(v) y = Add(x, c)", [10**5] * 3, "'c'.*limit"),
        ([3], "c = Range(zero, v, one) y = Gather(x, c)", 10**15, "'c'.*limit"),
        ([3], "y = Tile(x, v)", [10**9 // 3], "'y'.*limit"),
        ([3], "y = Pad(x, v)", [0, 10**15], "'y'.*limit"),
        ([3], "y = Reshape(x, v)", [1] * 8 + [3], "'y'.*rank 9"),
        ([1, 3, 26000, 26000], "y = Neg(x)", 0, "'x'.*limit"),
        ([1], "c = ConstantOfShape(v) d = MatMul(c, c) y = Add(x, d)", [4000] * 2, "'d'.*limit"),
        ([10**7, 1, 1], "y = RNN <hidden_size = 1> (x, w, w)", 0, "'y'.*steps"),
        ([1, 1, 3], "y = Conv <strides = [40000]> (x, w)", 0, "'y'.*stride"),
        ([1, 1, 3], "y = MaxPool <kernel_shape = [2], strides = [2147483648]> (x)", 0, "32 bits"),
    ],
)
def test_models_past_a_limit(shape, body, values, cause):
    weights = {"v": np.int64(values), "zero": np.int64(0), "one": np.int64(1), "w": floats(1, 1, 1)}
    assert_refused(parsed(f"g (float{shape} x) => (y) {{ {body} }}", **weights), cause)


def test_an_old_opset_is_refused_with_a_way_out():
    assert_refused(parsed("g (float[3] x) => (y) { y = Relu(x) }", 6), "6.*version_converter")


@pytest.mark.parametrize(
    ("dims", "cause"), [([4], "damaged"), ([-3], "damaged"), ([10**15], "limit"), ([1] * 9, "rank")]
)
def test_weights_that_contradict_their_shape(dims, cause):
    model = add(w=floats(3))
    model.graph.initializer[0].dims[:] = dims
    assert_refused(model, f"'w'.*{cause}")


@pytest.mark.parametrize(("dims", "cause"), [([10**5] * 3, "limit"), ([3], "damaged")])
def test_bad_sparse_weights(dims, cause):
    model = add()
    values, places = numpy_helper.from_array(floats(1), "w"), numpy_helper.from_array(ints(3))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, dims))
    assert_refused(model, f"'w'.*{cause}")


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weight is in `weights.bin` beside it."""
    path = tmp_path / "folder/model.onnx"
    path.parent.mkdir()
    options = {"size_threshold": 0, "location": "weights.bin"}
    onnx.save(add(w=floats(3)), path, save_as_external_data=True, **options)
    return path


def test_external_data_that_is_short_or_absent(external):
    os.truncate(external.with_name("weights.bin"), 11)
    assert_refused(external, r"'w'.*weights\.bin, which has only 11")
    external.with_name("weights.bin").unlink()
    assert_refused(external, r"'w'.*weights\.bin is missing")


@pytest.mark.parametrize("location", ["../weights.bin", "{}/weights.bin", "link.bin"])
def test_external_data_outside_the_folder(external, tmp_path, location):
    external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(tmp_path / "weights.bin")
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    assert_refused(external, "'w'.*outside the model's folder")


def test_a_proto_without_its_external_data(external):
    assert_refused(onnx.load(external, load_external_data=False), "'w'.*Pass the model's path")


def calling(*bodies):
    """A model that calls F0, where each function has one of the bodies."""
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    functions = (f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return parsed("g (float[3] x) => (y) { y = local.F0(x) }" + " ".join(functions))


def test_a_function_that_calls_itself():
    assert_refused(calling("y = local.F0(x)"), f"nested more than {limits.MAX_NESTING}")


def test_functions_that_multiply_past_the_node_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    doubling = (f"a = local.F{i}(x) y = local.F{i}(a)" for i in range(1, 12))
    assert_refused(calling(*doubling, "y = Neg(x)"), "more than 1,000 nodes")


def test_a_fault_inside_a_function_names_both_nodes():
    assert_refused(calling("[inner] y = Odd(x)"), r"local\.F0.*'inner' \(Odd\)")


def with_other_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(content)


def with_other_fields(model, rng):
    """Still a protobuf, so that the damage reaches the converters."""
    graph = model.graph
    node, weight = rng.choice(graph.node), rng.choice(graph.initializer)
    attribute = rng.choice([attribute for node in graph.node for attribute in node.attribute])
    match rng.randrange(6):
        case 0:
            node.input[rng.randrange(len(node.input))] = rng.choice([weight.name, "x", ""])
        case 1:
            node.op_type = rng.choice(OP_TYPES)
            del node.attribute[:]
        case 2:
            attribute.i = rng.choice(EXTREMES)
            attribute.ints[-1:] = [rng.choice(EXTREMES)]
        case 3:
            attribute.type = rng.randrange(15)
        case 4:
            values = numpy_helper.to_array(weight).copy()
            values.flat[rng.randrange(values.size)] = np.array(rng.choice(EXTREMES)).astype(
                values.dtype
            )
            weight.CopyFrom(numpy_helper.from_array(values, weight.name))
        case 5:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(EXTREMES)
    return model.SerializeToString()


@pytest.mark.parametrize("mutate", [with_other_bytes, with_other_fields])
def test_mutants_convert_or_are_refused(tmp_path, monkeypatch, mutate):
    # Mutants that are large but valid would only cost time.
    monkeypatch.setattr(limits, "MAX_ACTIVATION_ELEMENTS", 10**5)
    whole, refused = many_ops(), 0
    for seed in SEEDS:
        mutant = mutate(copy.deepcopy(whole), random.Random(seed))
        (tmp_path / "model.onnx").write_bytes(mutant)
        try:
            converted(tmp_path / "model.onnx")
        except ConversionError:
            refused += 1
    assert len(SEEDS) / 3 < refused < len(SEEDS)
