"""The models under tests/data/paddle, and legacy programs written here for single cases."""

import shutil
from pathlib import Path

import numpy as np

from npubridge import convert_subgraph
from npubridge.frontend.readers.paddle.schema import ATTRIBUTE_FIELDS, ProgramDesc

DATA = Path(__file__).parents[3] / "data" / "paddle"
_CODES = {field: code for code, field in ATTRIBUTE_FIELDS.items()}
_FIELDS = {bool: "bool", int: "int", float: "float", str: "string"}


def expected(name):
    """A stored model's input, and Paddle's results by the name of each case."""
    with np.load(DATA / name / "expected.npz") as stored:
        results = dict(stored)
    return results.pop("x"), results


def copied(name, folder):
    return Path(shutil.copytree(DATA / name, folder / "copy"))


def in_float(model, x, **options):
    return convert_subgraph(model, "xnnpack", precision="float32", shapes={"x": x.shape}, **options)


def only_output(result, x):
    (y,) = result.run({"x": x}).values()
    return y


def op(op_type, inputs=None, outputs=None, **attributes):
    """A legacy op; by default from x to y."""
    message = ProgramDesc().blocks.add().ops.add(type=op_type.encode())
    for slots, given in (
        (message.inputs, inputs or {"X": "x"}),
        (message.outputs, outputs or {"Out": "y"}),
    ):
        for slot, variable in given.items():
            slots.add(name=slot.encode(), variables=[variable.encode()])
    for name, value in attributes.items():
        field = "ints" if isinstance(value, list) else _FIELDS[type(value)]
        stored = value.encode() if isinstance(value, str) else value
        message.attributes.add(name=name.encode(), type=_CODES[field], **{field: stored})
    return message


def written(folder, shape, *ops):
    """The path of a legacy model that is fed x and fetches y."""
    program = ProgramDesc()
    block = program.blocks.add()
    tensor = {"dtype": 5, "dims": shape}
    block.variables.add(name=b"x", type={"kind": 7, "dense": {"tensor": tensor}})
    block.ops.append(op("feed", {"X": "feed"}, {"Out": "x"}, col=0))
    block.ops.extend([*ops, op("fetch", {"X": "y"}, {"Out": "fetch"}, col=0)])
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    return folder / "model.pdmodel"
