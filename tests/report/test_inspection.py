"""`inspect` on npubridge's files, on other converters', and on damaged ones."""

import copy
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from npubridge import ConversionError, convert_subgraph, get_target
from npubridge.report.inspection import inspect
from npubridge.targets import BUILT_IN
from npubridge.tflite.reader import read
from npubridge.tflite.writer import write
from tests.support import Net, random_feeds

OPS = schema.BuiltinOperator


def inspected(content, target="apu"):
    return inspect(content, "model.tflite", get_target(target))


def placement(report):
    return [(op.op, op.device, op.subgraph, op.reason, op.macs) for op in report.ops]


def first(root, code):
    graph = root.subgraphs[0]
    return next(
        op for op in graph.operators if root.operatorCodes[op.opcodeIndex].builtinCode == code
    )


def recode(root, **fields):
    """Turn the SIN into another op."""
    vars(root.operatorCodes[first(root, OPS.SIN).opcodeIndex]).update(fields)


def make_custom(root, name):
    recode(root, builtinCode=OPS.CUSTOM, deprecatedBuiltinCode=OPS.CUSTOM, customCode=name)


def weights(root):
    return root.subgraphs[0].tensors[first(root, OPS.CONV_2D).inputs[1]]


def set_metadata(root, text):
    entry = next(entry for entry in root.metadata if entry.name == b"npubridge")
    root.buffers[entry.buffer].data = np.frombuffer(text, np.uint8)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("apu", {"io_layout": "nhwc", "io_dtype": "int8"}),
        ("apu", {"precision": "uint8", "io_dtype": "uint8", "mean": [1, 2, 3], "std": 50}),
        ("apu", {"precision": "float16"}),
        ("edgetpu", {}),
        ("ethos-u", {"precision": "int16"}),
        ("xnnpack", {"precision": "float32"}),
        ("xnnpack", {"precision": "dynamic"}),
        ("apu", {"precision": "mixed"}),
    ],
)
def test_an_own_file_gives_the_report_of_its_conversion(mixed_model, target, options):
    feeds = random_feeds(mixed_model, 2)
    result = convert_subgraph(mixed_model, target, calibration=feeds, effort="fast", **options)
    made, found = result.report, inspected(result.tflite, target)
    assert found.ops == tuple(replace(op, snr_db=None, own_snr_db=None) for op in made.ops)
    assert found.inputs == made.inputs
    figures = ("snr_db", "max_error", "varying_snr_db", "agreement", "cosine", "equal_share")
    assert found.outputs == tuple(replace(p, **dict.fromkeys(figures)) for p in made.outputs)
    assert (found.precision, found.file_bytes) == (made.precision, made.file_bytes)


def test_an_own_file_names_the_output_that_feeds_a_state():
    net = Net()
    total = net.Add(net.input(1, 4), net.input(1, 4, name="h"))
    result = convert_subgraph(net.model(total), precision="float32", state={"h": total})
    assert [port.state for port in inspected(result.tflite).inputs] == [None, total]


def test_each_signature_is_inspected(mixed, edited):
    facts = json.loads(read(mixed.tflite, "").model.metadata["npubridge"])
    first_part = {key: facts.pop(key) for key in ("sources", "inputs", "outputs")}
    second_part = first_part | {"inputs": [{"name": "h", "state": "h"}], "outputs": []}
    facts |= {"version": 2, "signatures": {"serving_default": first_part, "step": second_part}}

    def add_signature(root):
        set_metadata(root, json.dumps(facts).encode())
        root.subgraphs.append(root.subgraphs[0])
        step = copy.deepcopy(root.signatureDefs[0])
        step.signatureKey, step.subgraphIndex = "step", 1
        step.inputs[0].name = step.outputs[0].name = "h"
        root.signatureDefs.append(step)

    report, alone = inspected(edited(mixed.tflite, add_signature)), inspected(mixed.tflite)
    main, step = report.signatures["serving_default"], report.signatures["step"]
    assert (main.ops, main.inputs, step.ops) == (alone.ops, alone.inputs, alone.ops)
    assert (step.inputs[0].name, step.inputs[0].state, step.outputs[0].name) == ("h", "h", "h")
    assert (len(report.cpu_ops), report.subgraphs) == (2 * len(alone.cpu_ops), alone.subgraphs)
    assert (report.warnings, alone.signatures) == (alone.warnings, {})


def test_reading_keeps_options_and_weights(mixed):
    once = read(mixed.tflite, "model.tflite").model
    convolution = next(op for op in once.operators if op.name == "CONV_2D")
    assert convolution.options["fusedActivationFunction"] == schema.ActivationFunctionType.RELU
    assert convolution.inputs[1].value.shape == (8, 3, 3, 3)
    assert len(convolution.inputs[1].channel_scales) == 8
    assert placement(inspected(write(once))) == placement(mixed.report)


def test_another_converters_file_is_placed_alike_and_named_by_tensor(mixed, edited):
    def disguise(root):
        root.metadata = root.signatureDefs = None
        for index, tensor in enumerate(root.subgraphs[0].tensors):
            tensor.name = f"t{index}"
        for code in root.operatorCodes:  # as converters before 2.4 wrote them
            code.builtinCode = 0

    report = inspected(edited(mixed.tflite, disguise))
    assert placement(report) == placement(mixed.report)
    assert (report.precision, report.inputs[0].name) == ("int8", "t0")
    assert all(op.sources[0].startswith("t") for op in report.ops)


def test_weights_may_follow_the_flatbuffer(mixed, edited):
    start = 1 << 16

    def move_out(root):
        buffer = root.buffers[weights(root).buffer]
        buffer.offset, buffer.size, buffer.data = start, len(buffer.data), None

    content = edited(mixed.tflite, move_out).ljust(start + 8 * 27, b"\1")
    assert placement(inspected(content)) == placement(mixed.report)
    with pytest.raises(ConversionError, match="past its end"):
        inspected(content[:-1])


def test_an_omitted_bias_is_no_damage(mixed, edited):
    content = edited(mixed.tflite, lambda root: first(root, OPS.CONV_2D).inputs.put(2, -1))
    assert placement(inspected(content)) == placement(mixed.report)


def test_custom_and_unknown_ops_stay_on_the_cpu(mixed, edited):
    custom = inspected(edited(mixed.tflite, lambda root: make_custom(root, "Mine\x1b")))
    assert "apu has no CUSTOM 'Mine\\x1b'" in str(custom)
    unknown = inspected(edited(mixed.tflite, lambda root: recode(root, builtinCode=9000)))
    assert "apu has no BUILTIN 9000" in str(unknown)


def test_what_rejects_a_whole_file_is_a_warning(mixed, edited):
    def change(root):
        recode(root, builtinCode=OPS.GELU, deprecatedBuiltinCode=127)
        graph = root.subgraphs[0]
        graph.tensors[graph.inputs[0]].shapeSignature = [-1, 8, 10, 3]
        root.subgraphs.append(graph)

    too_new, dynamic, nested = inspected(edited(mixed.tflite, change), "edgetpu").warnings
    assert "version 1 of GELU" in too_new
    assert "['image'] have open axes" in dynamic
    assert "has 1 more" in nested


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: make_custom(root, "ethos-u"), "compiled already"),
        (lambda root: set_metadata(root, b'{"version": 3}'), "newer npubridge"),
        (lambda root: set_metadata(root, b'{"version": 2}'), "metadata"),
        (lambda root: setattr(root.signatureDefs[0], "subgraphIndex", 1), "entry 1 of 1"),
        (lambda root: set_metadata(root, b'{"version": 1, "sources": 3}'), "metadata"),
        (lambda root: root.subgraphs.clear(), "no graph"),
        (lambda root: root.subgraphs[0].operators.reverse(), "read before it is computed"),
        (lambda root: first(root, OPS.SIN).outputs.put(0, 0), "SIN overwrites"),
        (lambda root: first(root, OPS.CONV_2D).inputs.put(0, 999), "entry 999"),
        (lambda root: setattr(first(root, OPS.CONV_2D), "builtinOptions", None), "CONV_2D, lacks"),
        (lambda root: weights(root).shape.put(0, 2**31 - 1), "does not fit its shape"),
        (lambda root: weights(root).shape.put(0, -8), "impossible shape"),
        (lambda root: weights(root).quantization.scale.put(0, np.nan), "not finite"),
        (lambda root: setattr(weights(root), "type", 99), "unknown type"),
    ],
)
def test_a_file_that_cannot_be_judged_is_refused(mixed, edited, change, message):
    with pytest.raises(ConversionError, match=message):
        inspected(edited(mixed.tflite, change))


@pytest.mark.parametrize("content", [b"", b"\x08\x07\x12onnx", b"version https://git-lfs"])
def test_another_format_is_refused(content):
    with pytest.raises(ConversionError, match=r"model\.tflite is not a \.tflite file"):
        inspected(content)


def test_mutated_files_are_refused_or_reported(mixed):
    generator, refused = random.Random(0), 0
    for trial in range(200):
        mutant = bytearray(mixed.tflite)
        for _ in range(generator.choice([1, 1, 4])):
            mutant[generator.randrange(len(mutant))] = generator.choice([0, 1, 127, 128, 255])
        length = generator.randrange(len(mutant)) if trial % 10 == 0 else None
        try:
            report = inspected(bytes(mutant[:length]), BUILT_IN[trial % len(BUILT_IN)])
        except ConversionError:
            refused += 1
        else:
            assert all(text.encode() for text in (str(report), report.to_json(), report.to_html()))
    assert 40 < refused < 190
