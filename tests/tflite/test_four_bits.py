"""4-bit weights, per channel and in blocks, as LiteRT runs them."""

import numpy as np
import pytest

from npubridge.cli import main
from npubridge.ir.tensor import Quant, Tensor
from npubridge.tflite.model import FileModel, Operator
from npubridge.tflite.reader import read
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write


def weights(rows, columns, blocks):
    """The tensor and its real values. Without blocks there is one scale for each row."""
    random = np.random.default_rng(0)
    values = random.integers(-8, 8, (rows, columns), np.int8)
    scales = random.integers(1, 100, (rows, blocks or 1)).astype(np.float32) / 1024
    tensor = Tensor("constant", values.shape, "int4", data=values, quant=Quant("int4", 0.1))
    tensor.channel_scales = scales if blocks else scales[:, 0]
    return tensor, values * np.repeat(scales, columns // (blocks or 1), axis=1)


def written(op):
    return write(FileModel({"x": op.operands[0]}, {"y": op.output}, [op]))


def dense(weight):
    rows, columns = weight.shape
    x, y = Tensor("input", (5, columns)), Tensor("dense", (5, rows))
    return written(Operator("FULLY_CONNECTED", 12, [x, weight], [y], {}, "FullyConnectedOptions"))


@pytest.mark.parametrize("kernels", ["xnnpack", "builtin"])
@pytest.mark.parametrize("blocks", [None, 1, 3])
def test_fully_connected_runs(blocks, kernels):
    weight, real = weights(7, 96, blocks)
    x = np.random.default_rng(1).normal(size=(5, 96)).astype(np.float32)
    session = Session(dense(weight), kernels)
    np.testing.assert_allclose(session.run([x])[0], x @ real.T, atol=0.1)
    assert bool(session.delegated()) == (kernels == "xnnpack")


@pytest.mark.parametrize("blocks", [None, 1, 3])
def test_embedding_lookup_runs(blocks):
    table, real = weights(7, 96, blocks)
    ids, rows = Tensor("input", (3,), "int32"), Tensor("gather", (3, 96))
    content = written(Operator("EMBEDDING_LOOKUP", 4, [ids, table], [rows]))
    np.testing.assert_allclose(Session(content).run([np.int32([6, 0, 2])])[0], real[[6, 0, 2]])


@pytest.mark.parametrize(("columns", "blocks"), [(33, None), (96, 3)])
def test_they_are_read_back_and_inspected(columns, blocks, tmp_path, capsys):
    weight, _ = weights(7, columns, blocks)
    (path := tmp_path / "m.tflite").write_bytes(dense(weight))
    back = read(path.read_bytes(), "m").model.operators[0].inputs[1]
    np.testing.assert_array_equal(back.data, weight.data, strict=True)
    np.testing.assert_array_equal(back.channel_scales, weight.channel_scales)
    main(["inspect", str(path), "-t", "edgetpu"])
    assert "FULLY_CONNECTED" in capsys.readouterr().out
