"""A .tflite file as a source: its names, its custom ops, and damage to it."""

import random
import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from npubridge import ConversionError, convert_subgraph, register_converter
from npubridge.cli import main
from npubridge.frontend import registry
from tests.converters.tflite import test_builtins, test_quantized, test_state
from tests.converters.tflite.files import File, checked, load, table
from tests.support import op_counts

EXTREMES = [0, 1, -1, 2, -2, 3, 7, 10**5, 2**31 - 1, -(2**31)]
REALS = [0.0, -1.0, 1e-38, 1e38, float("inf"), float("nan")]


def converted(file, folder, **options):
    return convert_subgraph(file.save(folder), "xnnpack", **{"precision": "float32", **options})


def signed():
    f = File()
    x = f.input(1, 4, 5, 3, name="detect_image:0", shapeSignature=[-1, -1, 5, 3])
    y = f.conv(x, f.normal(2, 1, 1, 3), f.normal(2), out=[f.tensor(name="Call:0")])
    ports = {"inputs": ("image", x), "outputs": ("scores", y)}
    sides = {k: [table("TensorMap", name=name, tensorIndex=i)] for k, (name, i) in ports.items()}
    f.root.signatureDefs = [table("SignatureDef", signatureKey="detect", **sides)]
    return f.finish(y)


def test_tensor_names_and_the_signature_are_kept(tmp_path):
    interpreter = load(checked(signed(), tmp_path).tflite)
    wanted = {"detect": {"inputs": ["image"], "outputs": ["scores"]}}
    assert interpreter.get_signature_list() == wanted
    assert interpreter.get_input_details()[0]["name"] == "detect_image:0"


def test_inspect_finds_the_facts_of_a_port_under_its_signature_name(tmp_path):
    result = converted(signed(), tmp_path, io_dtype={"image": "uint8"}, mean=10, std=2)
    result.save(path := tmp_path / "new.tflite")
    main(["inspect", str(path), "-t", "apu", "--report", str(tmp_path / "r.json")])
    (port,) = type(result.report).from_json((tmp_path / "r.json").read_text()).inputs
    assert (port.name, port.mean) == ("image", (10,))


def test_an_input_can_be_resized(tmp_path):
    report = converted(signed(), tmp_path, shapes={"image": (2, 9, 5, 3)}).report
    assert report.outputs[0].source_shape == (2, 9, 5, 2)


def test_other_signatures_are_kept(tmp_path):
    f = signed()
    index = test_state.applying(f, "SIN")
    f.root.signatureDefs.append(table("SignatureDef", signatureKey="train", subgraphIndex=index))
    assert list(converted(f, tmp_path).report.signatures) == ["detect", "train"]


def test_nhwc_removes_the_transposes_of_a_channels_first_file(tmp_path):
    f = File()
    x = f.op("TRANSPOSE", f.input(1, 3, 4, 5), [0, 2, 3, 1])
    f.finish(f.op("TRANSPOSE", f.conv(x, f.normal(2, 1, 1, 3), f.normal(2)), [0, 3, 1, 2]))
    assert op_counts(checked(f, tmp_path))["TRANSPOSE"] == 2
    assert op_counts(converted(f, tmp_path, io_layout="nhwc")) == {"CONV_2D": 1}


def test_tensors_may_lack_names_or_share_them(tmp_path):
    f = test_quantized.network("int8")
    for index, tensor in enumerate(f.graph.tensors[1:-1]):
        tensor.name = "same" if index % 2 else None
    checked(f, tmp_path, precision="int8")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (flexbuffers.Dumps({"gain": 2.5, "axes": [1, 2]}), {"gain": 2.5, "axes": [1, 2]}),
        (b"\1\0\0\0\2\0\0\0", {"custom_options": b"\1\0\0\0\2\0\0\0"}),
        (None, {}),
    ],
)
def test_a_custom_op_is_refused_until_it_has_a_converter(options, wanted, tmp_path, monkeypatch):
    monkeypatch.setitem(registry._CONVERTERS, "Acme's", [])
    f = File()
    f.finish(f.op("Acme's", f.op("SIN", f.input(2, 3)), custom=options))
    with pytest.raises(ConversionError, match=r"\(Acme's\): no converter(.|\n)*outputs=\['t1'\]"):
        converted(f, tmp_path)

    @register_converter("Acme's", framework="tflite")
    def double(b, x, **attributes):
        assert attributes == wanted
        return b.mul(x, 2)

    x = f.normal(2, 3)
    np.testing.assert_allclose(converted(f, tmp_path).run({"t0": x})["t2"], 2 * np.sin(x), 1e-5)


def calling_itself():
    f = File()
    indices = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    for each in (f, File(f)):
        each.finish(each.op("IF", each.input(1, dtype="bool"), options="If", **indices))
    return f


def doubling_calls():
    files = [File()]
    files += [File(files[0]) for _ in range(15)]
    for f in files:
        x, calls = (
            f.input(1, dtype="bool"),
            dict.fromkeys(("thenSubgraphIndex", "elseSubgraphIndex"), f.index + 1),
        )
        for _ in range(0 if f is files[-1] else 3):
            x = f.op("IF", x, x, options="If", out="bool", **calls)
        f.finish(x)
    return files[0]


def huge_sparse():
    f = File()
    sparsity = table("SparsityParameters", traversalOrder=[0, 1], dimMetadata=[])
    return f.finish(
        f.op("DENSIFY", f.constant(f.normal(2), shape=(10**6, 10**6), sparsity=sparsity))
    )


def single(name, *operands, **fields):
    return lambda: test_builtins.built(test_builtins.on(name, *operands, **fields))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (calling_itself, "call themselves"),
        (doubling_calls, "limit of 2,000 nodes"),
        (huge_sparse, "past the limit"),
        (single("SIN", shape=(10**5, 10**5)), "past the limit"),
        (single("TILE", [10**5, 10**5, 1, 1]), "past the limit"),
        (single("RFFT2D", [1, 2**30], out="complex64"), "past the limit"),
        (single("edgetpu-custom-op"), "compiled already"),
    ],
)
def test_limits(make, message, tmp_path, monkeypatch):
    monkeypatch.setattr("npubridge.limits.MAX_NODES", 2000)
    with pytest.raises(ConversionError, match=message):
        converted(make(), tmp_path)


@pytest.mark.parametrize(
    ("cut", "message"), [(0, "is empty"), (6, "not a .tflite"), (300, "cut short")]
)
def test_a_file_that_is_cut_short(cut, message, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(signed().content()[:cut])
    with pytest.raises(ConversionError, match=message):
        convert_subgraph(path)


def with_other_bytes(file, rng):
    content = bytearray(file.content())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(content)


def with_other_fields(file, rng):
    """Still a flatbuffer, so that the damage reaches the converters."""
    graph = rng.choice(file.root.subgraphs)
    op, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
    match rng.randrange(8):
        case 0:
            op.inputs = [*op.inputs[:-1], rng.randrange(-1, len(graph.tensors))][rng.randrange(2) :]
        case 1:
            code = file.root.operatorCodes[op.opcodeIndex]
            code.builtinCode, code.deprecatedBuiltinCode = rng.randrange(160), 0
            op.builtinOptions, op.builtinOptionsType = None, 0
        case 2:
            tensor.shape[-1:] = [rng.choice(EXTREMES)] * rng.randrange(3)
        case 3:
            tensor.type = rng.randrange(20)
        case 4:
            scale, zero = [rng.choice([*REALS, 0.5])] * rng.randint(1, 2), [rng.choice(EXTREMES)]
            tensor.quantization = table("QuantizationParameters", scale=scale, zeroPoint=zero)
        case 5 if tensor.buffer and tensor.type == schema.TensorType.INT32:
            buffer = file.root.buffers[tensor.buffer]
            values = buffer.data.view(np.int32).copy()
            values[rng.randrange(len(values))] = rng.choice(EXTREMES)
            buffer.data = values.view(np.uint8)
        case _ if op.builtinOptions and vars(op.builtinOptions):
            key, old = rng.choice(sorted(vars(op.builtinOptions).items()))
            if isinstance(old, int | float):
                setattr(
                    op.builtinOptions,
                    key,
                    type(old)(rng.choice(REALS if isinstance(old, float) else [-1, 0, 1, 3, 127])),
                )
    return file.content()


def any_builtin(rng):
    return test_builtins.built(rng.choice(test_builtins.CASES))


MODELS = {
    "builtins": any_builtin,
    "integer": lambda _: test_quantized.network("int8"),
    "lstm": lambda _: test_state.plain_lstm(),
    "variables": lambda _: test_state.streaming(0),
    "loop": lambda _: test_state.looping(lambda f: np.int32(1)),
}


@pytest.mark.parametrize("mutate", [with_other_bytes, with_other_fields])
@pytest.mark.parametrize("model", MODELS)
def test_mutants_convert_or_are_refused(model, mutate, tmp_path, monkeypatch):
    # A mutant may ask for a large model or a long loop, which is valid but slow.
    monkeypatch.setattr("npubridge.limits.MAX_ACTIVATION_ELEMENTS", 10**5)
    monkeypatch.setattr("npubridge.limits.MAX_STEPS", 50)
    path, rng, refused = tmp_path / "m.tflite", random.Random(0), 0
    for _ in range(40):
        path.write_bytes(mutate(MODELS[model](rng), rng))
        try:
            convert_subgraph(path, "xnnpack", precision="int8" if model == "integer" else "float32")
        except ConversionError:
            refused += 1
    assert 0 < refused < 40


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "m.tflite").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConversionError, match="git lfs pull"):
        convert_subgraph(tmp_path / "m.tflite")


def test_the_examples_of_the_manual(tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/tflite.md").read_text()
    quantizing, custom, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry._CONVERTERS, "Convolution2DTransposeBias", [])
    f = File()
    operands = f.input(1, 3, 4, 5), f.normal(6, 2, 2, 5), f.normal(6)
    f.finish(f.op("Convolution2DTransposeBias", *operands, custom=np.int32([1, 2, 2]).tobytes()))
    f.save(tmp_path).rename("float.tflite")
    np.save("samples.npy", f.normal(16, 3, 4, 5))
    exec(custom + quantizing, {"__name__": "example"})
    (output,) = load((tmp_path / "model.tflite").read_bytes()).get_output_details()
    assert tuple(output["shape"]) == (1, 6, 8, 6)
