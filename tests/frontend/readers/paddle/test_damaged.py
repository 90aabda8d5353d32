"""Bad Paddle models get a ConversionError that names the cause."""

import json
import pickle
import shutil

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, limits
from npubridge.cli import main
from npubridge.frontend.readers.paddle.schema import ProgramDesc
from tests.frontend.readers.paddle.models import DATA, copied, op, written

PROGRAMS = {"legacy": "model.pdmodel", "pir": "model.json"}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:12ab\nsize 9\n"
both_formats = pytest.mark.parametrize("form", PROGRAMS)


def assert_refused(path, cause):
    with pytest.raises(ConversionError, match=cause):
        convert_subgraph(path, "xnnpack", precision="float32")


@both_formats
@pytest.mark.parametrize("is_program", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        pytest.param(lambda old: b"", "is empty", id="empty"),
        pytest.param(lambda old: POINTER, "git lfs pull", id="pointer"),
        pytest.param(lambda old: old[:-99], "cut short", id="short"),
        pytest.param(lambda old: b"<html>Not found</html>", "damaged", id="page"),
        pytest.param(lambda old: pickle.dumps({"w": [1.0]}), "damaged", id="pickle"),
    ],
)
def test_damaged_files(tmp_path, form, is_program, damage, cause):
    folder = copied(f"{form}/classifier", tmp_path)
    path = folder / (PROGRAMS[form] if is_program else "model.pdiparams")
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, f"{path.name} .*{cause}")


@both_formats
def test_weights_of_another_model(tmp_path, form):
    folder = copied(f"{form}/classifier", tmp_path)
    weights = folder / "model.pdiparams"
    weights.write_bytes(weights.read_bytes() * 2)
    assert_refused(folder, "belongs to another model: .* bytes are left")
    shutil.copy(DATA / form / "swin/model.pdiparams", folder)
    assert_refused(folder, "belongs to another model: variable .* has shape")


@both_formats
def test_weights_with_nan(tmp_path, form):
    weights = copied(f"{form}/classifier", tmp_path) / "model.pdiparams"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    assert_refused(weights, "holds NaN")


@both_formats
def test_a_missing_file(tmp_path, form):
    folder = copied(f"{form}/classifier", tmp_path)
    (folder / "model.pdiparams").rename(tmp_path / "model.pdiparams")
    assert_refused(folder, r"model\.pdiparams is missing")
    assert_refused(tmp_path / "model.pdiparams", "holds no graph")
    assert_refused(tmp_path / PROGRAMS[form], "does not exist")


@both_formats
def test_control_flow(form):
    assert_refused(DATA / form / "branching", r"control flow \((conditional_block|if)\)")


@both_formats
def test_too_many_ops(monkeypatch, form):
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    assert_refused(DATA / form / "classifier", "ops; the limit is 10")


@pytest.mark.parametrize(
    ("name", "cause"), [("best.pdparams", "training checkpoint"), ("rec.nb", "Paddle-Lite's opt")]
)
def test_paddles_other_formats(tmp_path, name, cause):
    (tmp_path / name).write_bytes(pickle.dumps({}))
    assert_refused(tmp_path / name, cause)
    assert_refused(tmp_path, cause)


def test_folders_with_no_model_or_several(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert_refused(tmp_path, "holds no Paddle model")
    assert_refused(tmp_path / "config.json", "JSON, but no Paddle program")
    for name in ("det.pdmodel", "rec.pdmodel"):
        shutil.copy(DATA / "legacy/pooling/model.pdmodel", tmp_path / name)
    assert_refused(tmp_path, r"several models: det\.pdmodel, rec\.pdmodel")


def test_a_training_program(tmp_path):
    path = written(tmp_path, (1, 3), op("relu"))
    program = ProgramDesc.FromString(path.read_bytes())
    del program.blocks[0].ops[-1]
    path.write_bytes(program.SerializeToString())
    assert_refused(path, "training program")


@pytest.mark.parametrize("spelling", ["relative", "absolute", "link"])
def test_a_variable_cannot_reach_outside_the_folder(tmp_path, spelling):
    folder, old = copied("legacy/file_per_variable", tmp_path), "create_parameter_0.w_0"
    outside = (folder / old).rename(tmp_path / "outside")
    new = {"relative": "../outside", "absolute": str(outside), "link": "link"}[spelling]
    (folder / "link").symlink_to(outside)
    program = ProgramDesc.FromString((folder / "__model__").read_bytes())
    next(v for v in program.blocks[0].variables if v.name == old.encode()).name = new.encode()
    (folder / "__model__").write_bytes(program.SerializeToString())
    assert_refused(folder, "outside the model's folder")


def test_a_missing_file_of_one_variable(tmp_path):
    folder = copied("legacy/file_per_variable", tmp_path)
    (folder / "create_parameter_3.w_0").unlink()
    assert_refused(folder, "a file for its variable 'create_parameter_3.w_0'")


@pytest.mark.parametrize(
    ("ops", "cause"),
    [
        ([op("relu", {"X": "ghost"})], "'ghost', which nothing in the model defines"),
        ([op("relu", {"X": "y"}, {"Out": "z"}), op("abs", {"X": "z"})], "cycle"),
        ([op("reshape2", shape=[2, 2])], r"node 'y' \(reshape\).*\[1, 3\]"),
        ([op("fill_constant", {"ValueTensor": ""}, shape=[10**5] * 3, value=1.0)], "limit"),
    ],
    ids=["dangling", "cycle", "shapes", "huge"],
)
def test_unsound_graphs(tmp_path, ops, cause):
    assert_refused(written(tmp_path, (1, 3), *ops), cause)


def test_a_pir_value_that_is_read_before_it_is_made(tmp_path):
    path = copied("pir/classifier", tmp_path) / "model.json"
    document = json.loads(path.read_text())
    document["program"]["regions"][0]["blocks"][0]["ops"].reverse()
    path.write_text(json.dumps(document))
    assert_refused(path, "read before any op makes it")


def test_json_that_is_nested_without_end(tmp_path):
    (tmp_path / "model.json").write_text("[" * 100_000)
    assert_refused(tmp_path / "model.json", "damaged")


def test_the_command_line_gives_the_message_and_keeps_the_old_file(tmp_path, capsys):
    output = tmp_path / "old.tflite"
    output.write_bytes(b"old")
    assert main(["convert", str(DATA / "pir/branching"), "-o", str(output)]) != 0
    assert "control flow" in " ".join(capsys.readouterr().err.split())
    assert output.read_bytes() == b"old"
