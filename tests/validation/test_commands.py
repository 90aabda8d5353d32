"""`npubridge bundle`, `npubridge validate` and the stand-alone script."""

import ast
import io
import json
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from npubridge import convert_subgraph
from npubridge.validation.runner.model import read_model
from npubridge.validation.script import standalone_script
from tests.support import Net

PASSED, SETUP_FAILED = 0, 2
SCRIPT = Path(__file__).parents[2] / "tools" / "validate_on_device.py"
NORMALISATION = {"mean": [120, 110, 100], "std": [60, 70, 80]}


def member(bundle, name):
    with zipfile.ZipFile(bundle) as archive:
        return archive.read(name)


def bundled_inputs(bundle):
    return np.load(io.BytesIO(member(bundle, "inputs/0.npy")))


def test_the_script_is_current_and_is_what_bundles_run(case):
    assert not SCRIPT.is_symlink()
    assert SCRIPT.read_text() == standalone_script(), "run python -m tools.make_device_script"
    assert member(case.bundle, "__main__.py").decode() == standalone_script()


def test_the_script_is_python_3_7_and_defines_no_name_twice():
    tree = ast.parse(standalone_script(), feature_version=(3, 7))
    names = Counter(
        node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    targets = (node.targets[0] for node in tree.body if isinstance(node, ast.Assign))
    names.update(n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))
    assert [name for name, count in names.items() if count > 1] == []
    assert "import npubridge" not in standalone_script()
    assert "from npubridge." not in standalone_script()


def test_the_script_runs_alone_on_a_model_and_arrays(case, python, on_device, tmp_path):
    script = shutil.copy(SCRIPT, tmp_path)
    status, report = on_device(python, script, case.model, case.samples)
    assert status == PASSED
    assert any("own CPU kernels" in note for note in report["notes"])
    # Real values in the source's axis order, for a file that is int8 and NHWC.
    results = [case.result.run({"image": image[None]}) for image in case.feeds["image"]]
    outputs = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    np.savez(tmp_path / "io.npz", **case.feeds, **outputs)
    status, report = on_device(python, script, case.model, "io.npz")
    assert (status, report["samples"]) == (PASSED, 4)
    assert not any("own CPU kernels" in note for note in report["notes"])


@pytest.mark.parametrize("missing", ["numpy", "ai_edge_litert"])
def test_a_missing_package_is_a_setup_failure(case, missing):
    start = (
        f"import runpy, sys; sys.modules.update({missing}=None, tflite_runtime=None); "
        f"runpy.run_path({str(case.bundle)!r}, run_name='__main__')"
    )
    finished = subprocess.run([sys.executable, "-c", start], capture_output=True, text=True)
    assert finished.returncode == SETUP_FAILED
    assert "Install" in finished.stderr


def test_the_text_report(case, cli, tmp_path):
    finished = cli("validate", "--threads", "2", case.bundle, "--save-json", tmp_path / "r.json")
    assert finished.status == PASSED
    assert finished.out.startswith("PASSED")
    for fact in ("features", "scores", "allowed", "xnnpack", "p95", "2 thread", np.__version__):
        assert fact in finished.out
    assert json.loads((tmp_path / "r.json").read_text())["latency_ms"]["runs"] == 20


def test_bundles_are_reproducible_and_capped(case, cli, tmp_path):
    again = tmp_path / "again.pyz"
    cli("bundle", case.model, "--samples", case.samples, "-o", again)
    assert again.read_bytes() == case.bundle.read_bytes()
    cli("bundle", case.model, "--samples", case.samples, "-o", again, "--count", "2")
    np.testing.assert_array_equal(bundled_inputs(again), bundled_inputs(case.bundle)[:2])


@pytest.mark.parametrize(
    "options",
    [{}, {"io_layout": "nhwc", "io_dtype": "int8"}, {"io_dtype": "uint8", **NORMALISATION}],
    ids=["float", "nhwc", "pixels"],
)
def test_the_source_model_gives_float_expectations(make_case, validate, options):
    bundle = make_case(arguments=["--source", "SOURCE"], **options).bundle
    for output in validate(bundle)[1]["outputs"]:
        assert 25 < output["float_snr_db"]["device"] < 70
        assert 25 < output["float_snr_db"]["host"] < 70


@pytest.mark.parametrize("layout", ["source", "nhwc"])
def test_images_reach_a_pixel_input_unchanged(make_case, cli, tmp_path, layout):
    model = make_case(1, io_layout=layout, io_dtype="uint8", **NORMALISATION).model
    pixels = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    bundle = tmp_path / "check.pyz"
    for flags, wanted in (((), pixels), (("--bgr",), pixels[..., ::-1])):
        assert cli("bundle", model, "--samples", tmp_path, "-o", bundle, *flags).status == 0
        wanted = wanted if layout == "nhwc" else wanted.transpose(2, 0, 1)
        np.testing.assert_array_equal(bundled_inputs(bundle)[0, 0], wanted)


@pytest.mark.parametrize("shape", [(3, 8, 10), (3, 3, 3), (8, 3, 3)])
def test_a_pixel_input_needs_no_batch_axis(cli, tmp_path, shape):
    net = Net()
    model = net.model(net.Tanh(net.input(*shape)))
    pixels = np.random.default_rng(0).integers(0, 256, (2, *shape))
    along = (3, 1, 1) if shape[0] == 3 else (3,)
    mean, std = (np.reshape(NORMALISATION[key], along) for key in ("mean", "std"))
    samples, file, bundle = (tmp_path / name for name in ("x.npy", "m.tflite", "check.pyz"))
    np.save(samples, (pixels - mean) / std)
    convert_subgraph(model, calibration=samples, io_dtype="uint8", **NORMALISATION).save(file)
    assert cli("bundle", file, "--samples", samples, "-o", bundle).status == 0
    np.testing.assert_array_equal(bundled_inputs(bundle), pixels)


def test_images_are_normalised_as_asked(case, cli, tmp_path):
    Image.new("RGB", (10, 8), (64, 128, 192)).save(tmp_path / "image.png")
    bundle = tmp_path / "check.pyz"
    cli("bundle", case.model, "--samples", tmp_path, "--mean", "128", "--std", "128", "-o", bundle)
    tensor = read_model(str(case.model)).inputs[0].tensor
    real = (bundled_inputs(bundle)[0, 0, 0, 0].astype(int) - tensor.zero_point) * tensor.scale
    np.testing.assert_allclose(real, [-0.5, 0, 0.5], atol=tensor.scale)


def test_samples_far_out_of_range_draw_a_warning(case, cli, tmp_path):
    np.save(tmp_path / "pixels.npy", np.full((2, 3, 8, 10), 200, np.uint8))
    finished = cli("validate", case.model, "--samples", tmp_path / "pixels.npy")
    assert "outside the input's range" in finished.err
    assert "warning" not in cli("validate", case.model, "--samples", case.samples).err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"picture": np.zeros((1, 3, 8, 10))}, "must hold the inputs ['image']"),
        ({"image": np.zeros((1, 3, 8, 10)), "scores": np.zeros((1, 5))}, "all or none"),
        ({"image": np.zeros((1, 3, 9, 9))}, "have shape [1, 3, 9, 9]"),
        ({"image": np.zeros((0, 3, 8, 10))}, "one or more samples"),
        ({"image": np.zeros((1, 3, 8, 10), np.uint8)}, "are uint8, but the tensor is int8"),
        ({"image": np.full((1, 3, 8, 10), np.nan)}, "NaN"),
        (
            {
                "image": np.zeros((2, 3, 8, 10)),
                "features": np.zeros((2, 8, 8, 10)),
                "scores": np.zeros((1, 5)),
            },
            "same number of samples",
        ),
    ],
)
def test_arrays_that_do_not_fit_are_refused(case, validate, tmp_path, arrays, message):
    np.savez(tmp_path / "io.npz", **arrays)
    status, report = validate(case.model, tmp_path / "io.npz")
    assert status == SETUP_FAILED
    assert message in report["error"]


def test_wrong_files_are_setup_failures(case, validate, tmp_path):
    (tmp_path / "short.tflite").write_bytes(case.model.read_bytes()[:2000])
    for arguments, message in (
        ([tmp_path / "absent.pyz"], "No such file"),
        ([case.model], "needs its samples"),
        ([case.source, case.samples], "is not a .tflite file"),
        ([tmp_path / "short.tflite", case.samples], "is damaged"),
        ([case.model, case.source], "as an .npz"),
        ([case.model, "--samples", tmp_path / "absent.npy"], "do not exist"),
        ([case.model, "--samples", "random", "--count", "0"], "--count"),
    ):
        status, report = validate(*arguments)
        assert status == SETUP_FAILED
        assert message in report["error"]


@pytest.mark.parametrize(
    "arguments",
    [["--runs", "0"], ["--tolerance", "nan"], ["--delegate-option", "usb"], ["--bgr"]],
)
def test_bad_options_are_refused(case, cli, arguments):
    with pytest.raises(SystemExit) as stop:
        cli("validate", case.bundle, *arguments)
    assert stop.value.code == SETUP_FAILED


def test_a_bundle_never_replaces_its_model(case, cli, tmp_path):
    model = Path(shutil.copy(case.model, tmp_path))
    assert cli("bundle", model, "--samples", "random", "-o", model).status == SETUP_FAILED
    assert model.read_bytes() == case.model.read_bytes()


def test_the_source_fits_a_renamed_nhwc_file(make_case, make_onnx, edit_model, case, validate):
    nodes = [helper.make_node("Sigmoid", ["image"], ["mask"])]
    source = make_onnx(nodes, {"image": (1, 3, 8, 10)}, {"mask": 1}, {})
    sigmoid = make_case(source, io_layout="nhwc")

    def disguise(model):
        model.metadata = model.signatureDefs = None
        for index, tensor in enumerate(model.subgraphs[0].tensors):
            tensor.name = f"tensor{index}"

    foreign = edit_model(sigmoid.model, disguise)
    status, report = validate(foreign, "--samples", "random", "--source", sigmoid.source)
    assert status == PASSED
    assert report["outputs"][0]["float_snr_db"]["device"] > 15
    status, report = validate(foreign, "--samples", "random", "--source", case.source)
    assert status == SETUP_FAILED
    assert "omit --source" in report["error"]


def test_a_plugin_lets_the_source_hold_a_custom_op(make_case, make_onnx, tmp_path):
    nodes = [helper.make_node("Tanh", ["image"], ["y"])]
    custom = make_onnx(nodes, {"image": (1, 3, 8, 10)}, {"y": 1}, {})
    built_in = make_case(custom)
    custom.graph.node[0].op_type, custom.graph.node[0].domain = "Squash", "acme"
    custom.opset_import.append(helper.make_opsetid("acme", 1))
    (tmp_path / "custom.onnx").write_bytes(custom.SerializeToString())
    (tmp_path / "plugin.py").write_text(
        "import npubridge\n"
        "npubridge.register_converter('Squash', domain='acme')(lambda b, x: b.unary('tanh', x))\n"
    )

    def run(command, *more):
        arguments = [built_in.model, "--samples", built_in.samples, *more]
        start = [sys.executable, "-m", "npubridge", command, "--source", tmp_path / "custom.onnx"]
        return subprocess.run(
            [*start, *arguments], cwd=SCRIPT.parents[1], capture_output=True, text=True
        )

    plugin = ("--plugin", tmp_path / "plugin.py")
    assert "Squash" in run("validate").stderr
    assert run("bundle", *plugin, "-o", tmp_path / "check.pyz").returncode == 0
    report = json.loads(run("validate", *plugin, "--json").stdout)
    assert report["outputs"][0]["float_snr_db"]["device"] > 30


def test_a_file_with_a_zip_of_labels_at_its_end_validates(case, cli, python, on_device, tmp_path):
    model = Path(shutil.copy(case.model, tmp_path))
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    assert cli("bundle", model, "--samples", case.samples, "-o", tmp_path / "c.pyz").status == 0
    status, report = on_device(python, "c.pyz")
    assert (status, report["ops"]["status"]) == (PASSED, "agree")
