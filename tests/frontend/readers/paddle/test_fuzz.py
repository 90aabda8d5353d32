"""Mutants of the stored models convert or are refused; any other exception fails."""

import json
import random

import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers.paddle.legacy_ops import PIR_FORMS
from npubridge.frontend.readers.paddle.schema import ProgramDesc
from tests.frontend.readers.paddle.models import copied

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 10**5, 2**31 - 1, -(2**31)]
REALS = [0.0, -1.0, 1e-38, 1e38, float("inf"), float("nan")]
JSON_VALUES = [*INTEGERS, *REALS, 10**15, 10**400, None, True, "", "x", "int64", [], [[1]], {}]


def with_other_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(content)


def with_other_fields(content, rng):
    """Still a protobuf, so that the damage reaches the converters."""
    program = ProgramDesc.FromString(content)
    block = program.blocks[0]
    op, variable = rng.choice(block.ops), rng.choice(block.variables)
    slot = rng.choice([*op.inputs, *op.outputs])
    attribute = rng.choice([a for op in block.ops for a in op.attributes if a.name[:3] != b"op_"])
    match rng.randrange(8):
        case 0:
            slot.variables[:] = [rng.choice(block.variables).name for _ in range(rng.randrange(3))]
        case 1:
            op.type = rng.choice(sorted(PIR_FORMS)).encode()
            del op.attributes[:]
        case 2:
            attribute.type = rng.randrange(19)
        case 3:
            variable.type.dense.tensor.dims[-1:] = [rng.choice([*INTEGERS, 10**15])]
        case 4:
            block.ops.remove(op)
        case _:
            attribute.int = attribute.long = rng.choice(INTEGERS)
            attribute.float, attribute.bool = rng.choice(REALS), not attribute.bool
            attribute.ints[-1:] = attribute.longs[-1:] = [rng.choice(INTEGERS)]
    return program.SerializeToString()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def with_other_json(content, rng):
    document = json.loads(content)
    op = rng.choice(document["program"]["regions"][0]["blocks"][0]["ops"])
    parent, key = rng.choice(list(places(op)))
    if rng.randrange(4):
        parent[key] = rng.choice(JSON_VALUES)
    else:
        del parent[key]
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("model", "file", "mutate"),
    [
        ("legacy/classifier", "model.pdmodel", with_other_bytes),
        ("legacy/old_ops", "model.pdmodel", with_other_fields),
        ("quantized/frozen", "model.pdmodel", with_other_fields),
        ("quantized/linear_pairs", "model.pdiparams", with_other_bytes),
        ("pir/resize", "model.json", with_other_json),
        ("pir/swin", "model.json", with_other_json),
    ],
)
def test_mutants_convert_or_are_refused(tmp_path, model, file, mutate):
    path = copied(model, tmp_path) / file
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(40):
        path.write_bytes(mutate(original, rng))
        try:
            convert_subgraph(path, "xnnpack", precision="float32")
        except ConversionError:
            refused += 1
    assert 0 < refused < 40
