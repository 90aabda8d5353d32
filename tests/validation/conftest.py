import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

from npubridge import convert_subgraph
from npubridge.cli import main
from tests.validation.models import SHAPE, build_onnx, convolutions


@pytest.fixture(scope="session")
def make_onnx():
    return build_onnx


@pytest.fixture(scope="session")
def make_case(tmp_path_factory):
    """Convert a model and bundle it. Gives the paths of every file on the way."""

    def make(source=3, samples=None, *, arguments=(), **options):
        folder = tmp_path_factory.mktemp("case")
        case = SimpleNamespace(
            source=folder / "net.onnx",
            model=folder / "net.tflite",
            samples=folder / "samples.npz",
            bundle=folder / "check.pyz",
        )
        onnx.save(convolutions(source) if isinstance(source, int) else source, case.source)
        if samples is None:
            images = np.random.default_rng(1).uniform(-1, 1, (4, *SHAPE[1:]))
            samples = {"image": images.astype(np.float32)}
        case.feeds = samples
        np.savez(case.samples, **samples)
        options.setdefault("target", "xnnpack")
        case.result = convert_subgraph(case.source, calibration=samples, effort="fast", **options)
        case.result.save(case.model)
        command = ["bundle", case.model, "--samples", case.samples, "-o", case.bundle, *arguments]
        assert main([str(case.source if part == "SOURCE" else part) for part in command]) == 0
        return case

    return make


@pytest.fixture(scope="session")
def case(make_case):
    return make_case(target="apu", io_layout="nhwc", io_dtype="int8")


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def validate(cli):
    """Run `npubridge validate`, and give its exit status and JSON report."""

    def run(*arguments):
        finished = cli("validate", *arguments, "--json", "--runs", "1")
        return finished.status, json.loads(finished.out)

    return run


def named_python(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a Python with tflite-runtime")
    return os.environ[variable]


@pytest.fixture
def board_python():
    """A Python with tflite-runtime 2.14."""
    return named_python("NPUBRIDGE_BOARD_PYTHON")


@pytest.fixture
def coral_python():
    """Python 3.7 with tflite-runtime 2.7."""
    return named_python("NPUBRIDGE_CORAL_PYTHON")


@pytest.fixture(params=["host", "board", "coral"])
def python(request):
    if request.param == "host":
        return sys.executable
    return request.getfixturevalue(f"{request.param}_python")


@pytest.fixture
def on_device(tmp_path):
    """Run a script in a process of its own, away from the checkout."""

    def run(python, *arguments, **environment):
        command = [python, "-I", *map(str, arguments), "--json", "--runs", "2"]
        finished = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | environment
        )
        assert "Traceback" not in finished.stderr, finished.stderr
        return finished.returncode, json.loads(finished.stdout)

    return run


@pytest.fixture(scope="session")
def delegate(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library = tmp_path_factory.mktemp("delegate") / "libedgetpu.so.1"
    source = Path(__file__).with_name("copy_delegate.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def edit_model(tmp_path):
    """Write a copy of a .tflite file, changed through the object API."""

    def edit(path, change):
        model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()))
        change(model)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        edited = tmp_path / f"edited{len(list(tmp_path.iterdir()))}.tflite"
        edited.write_bytes(builder.Output())
        return edited

    return edit


@pytest.fixture
def corrupt_weight(edit_model):
    """Flip the sign bit of one weight of the nth convolution."""

    def corrupt(path, nth):
        def change(model):
            graph = model.subgraphs[0]
            codes = [code.builtinCode for code in model.operatorCodes]
            conv = schema.BuiltinOperator.CONV_2D
            op = [op for op in graph.operators if codes[op.opcodeIndex] == conv][nth]
            weights = model.buffers[graph.tensors[op.inputs[1]].buffer].data
            weights[len(weights) // 16] ^= 0x80

        return edit_model(path, change)

    return corrupt


@pytest.fixture
def repack(tmp_path):
    """Write a sound zip of a bundle's members, with some replaced or, by None, removed."""

    def write(bundle, changes):
        with zipfile.ZipFile(bundle) as archive:
            members = {name: archive.read(name) for name in archive.namelist()} | changes
        path = tmp_path / "repacked.pyz"
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                if content is not None:
                    archive.writestr(name, content)
        return path

    return write
