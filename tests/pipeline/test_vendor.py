"""`convert --compile`: with the real Vela, and with stand-ins for the other compilers."""

import json
import os
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from npubridge import ConversionError, Report, get_target
from npubridge.cli import main
from npubridge.tflite.reader import read
from npubridge.verify import compiler as vendor
from tests.support import Net

FAILED = 2
needs_vela = pytest.mark.skipif(not find_spec("ethosu"), reason="Vela is not installed")
# It prints a reply in the form that Coral documents, and keeps its arguments.
EDGETPU_MOCK = """#!{python}
import json, pathlib, sys

home, arguments = pathlib.Path(__file__).parent, sys.argv[1:]
(home / "arguments.json").write_text(json.dumps(arguments))
reply = json.loads((home / "reply.json").read_text())
model = pathlib.Path(arguments[-1])
if reply["writes"]:
    compiled = pathlib.Path(arguments[arguments.index("-o") + 1], model.stem + "_edgetpu.tflite")
    compiled.write_bytes(b"compiled" + model.read_bytes())
print("Edge TPU Compiler version 16.0.384591198\\n\\nNumber of Edge TPU subgraphs: 1")
print(reply["text"])
sys.exit(reply["status"])
"""
MAPPED = "Mapped to Edge TPU"
CASTS = [
    ("QUANTIZE", 1, "Operation is otherwise supported, but not mapped due to some limitation"),
    ("DEQUANTIZE", 1, "Operation is working on an unsupported data type"),
]


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Compile conv, gate, second conv and pool, in a folder whose name a shell would misread."""
    folder = tmp_path / "a b;$(c)"
    folder.mkdir()
    monkeypatch.chdir(folder)
    net = Net()
    x = net.Sigmoid(net.conv(net.input(1, 4, 8, 8), 4, 8, name="first"), name="gate")
    x = net.conv(x, 8, 4, 3, name="second")
    onnx.save(net.model(net.MaxPool(x, kernel_shape=[2, 2], name="pool")), "net.onnx")

    def run(target, flags=""):
        line = f"convert net.onnx -t {target} --calibration random --effort fast --io-layout nhwc"
        line += f" --compile --report r.json {flags}"
        status = main([*line.split(), "-o", str(folder / "-net.tflite")])
        report = None if status else Report.from_json(Path("r.json").read_text())
        return SimpleNamespace(status=status, report=report, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def edgetpu(tmp_path, monkeypatch):
    """Install the mock, with the rows of its table. Gives a way to read its arguments."""
    home = tmp_path / "bin"
    home.mkdir()
    (home / "edgetpu_compiler").write_text(EDGETPU_MOCK.format(python=sys.executable))
    (home / "edgetpu_compiler").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=os.pathsep)

    def reply(rows=(), **fields):
        lines = [f"{kind:30} {count:<10} {status}" for kind, count, status in rows]
        table = "\n".join([f"\n{'Operator':30} {'Count':10} Status\n", *lines])
        text = f"{table}\nCompilation succeeded! "
        fields = {"text": text, "status": 0, "writes": True} | fields
        (home / "reply.json").write_text(json.dumps(fields))
        return lambda: json.loads((home / "arguments.json").read_text())

    return reply


@needs_vela
def test_vela_compiles_for_the_chosen_accelerator(convert):
    small = convert("ethos-u", "--accelerator ethos-u55-32 --strict")
    verdict = small.report.compiler
    assert (verdict.npu_ops, verdict.cpu_ops, verdict.agrees, verdict.refusals) == (4, 0, True, ())
    assert "vela puts 4 ops on the NPU and 0 on the CPU, as predicted" in small.out
    assert sorted(os.listdir()) == ["-net.tflite", "-net_vela.tflite", "net.onnx", "r.json"]
    assert Path(verdict.output).samefile("-net_vela.tflite")
    assert b"ethos-u\0" in Path(verdict.output).read_bytes()
    large = convert("ethos-u", "--compiler-arg=--accelerator-config=ethos-u55-256")
    assert 0 < large.report.compiler.cycles < verdict.cycles


@needs_vela
def test_vela_is_told_the_op_types_that_the_user_withheld(convert):
    report = convert("ethos-u", "--cpu gate").report
    assert (report.compiler.cpu_ops, report.compiler.agrees) == (1, True)
    # Its flag takes types, so one convolution of two cannot be named.
    report = convert("ethos-u", "--cpu second").report
    assert (report.compiler.cpu_ops, report.compiler.agrees) == (0, False)
    assert "chosen CONV_2D ops" in report.warnings[-1]


@needs_vela
def test_the_verdict_names_the_accelerator_and_the_version(convert):
    finished = convert("ethos-u85")
    verdict = finished.report.compiler
    assert (verdict.accelerator, verdict.version) == ("ethos-u85-256", version("ethos-u-vela"))
    assert f"version {verdict.version} and accelerator ethos-u85-256" in finished.out
    assert "predicted for ethos-u85-256 with Vela 5.2" in finished.out
    assert not finished.report.memory.estimated
    assert "Use the target ethos-u55" in convert("ethos-u85", "--accelerator ethos-u55-128").err


@needs_vela
def test_an_unknown_accelerator_is_refused_before_converting(convert):
    finished = convert("ethos-u", "--accelerator ethos-u99")
    assert finished.status == FAILED
    assert "ethos-u65-256" in finished.err
    assert "Reading" not in finished.err
    assert "usage" not in finished.err


def test_the_edge_tpu_compiler_agrees(convert, edgetpu):
    rows = [("CONV_2D", 2, MAPPED), ("LOGISTIC", 1, MAPPED), ("MAX_POOL_2D", 1, MAPPED)]
    arguments = edgetpu([*rows, *CASTS])
    verdict = convert("edgetpu", "--compiler-arg=-a").report.compiler
    assert (verdict.npu_ops, verdict.cpu_ops, verdict.agrees, verdict.refusals) == (4, 0, True, ())
    assert Path("-net_edgetpu.tflite").read_bytes()[8:] == Path("-net.tflite").read_bytes()
    assert {"-a", "-s"} < set(arguments())
    assert "-i" not in arguments()


def test_the_edge_tpu_compiler_differs(convert, edgetpu):
    after = "More than one subgraph is not supported"
    rows = [("CONV_2D", 1, MAPPED), ("LOGISTIC", 1, "Operation not supported")]
    edgetpu([*rows, ("CONV_2D", 1, after), ("MAX_POOL_2D", 1, after), *CASTS])
    strict = convert("edgetpu", "--strict")
    assert (strict.status, os.listdir()) == (FAILED, ["net.onnx"])
    assert "1 LOGISTIC: Operation not supported" in strict.err
    finished = convert("edgetpu")
    assert "1 op on the NPU and 3 on the CPU, which differs from the prediction" in finished.out
    assert f"1 CONV_2D: {after}" in finished.report.compiler.refusals


def test_the_edge_tpu_compiler_is_told_where_to_stop(convert, edgetpu):
    arguments = edgetpu(CASTS)
    convert("edgetpu", "--cpu second")
    assert arguments()[arguments().index("-i") + 1] == "gate"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status": 1, "text": "Internal compiler error\x1b"}, "Internal compiler error\\x1b"),
        ({"writes": False}, "wrote no .tflite file"),
        ({"text": "All is well"}, "unknown form"),
        ({}, "unknown form"),
    ],
)
def test_a_failing_compiler_leaves_old_files_whole(convert, edgetpu, reply, message):
    edgetpu(**reply)
    old = [Path("-net.tflite"), Path("-net_edgetpu.tflite")]
    for path in old:
        path.write_text("old")
    finished = convert("edgetpu")
    assert finished.status == FAILED
    assert message in finished.err
    assert [path.read_text() for path in old] == ["old", "old"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("edgetpu", "edgetpu_compiler is not on the PATH"),
        ("ethos-u", "pip install ethos-u-vela"),
        ("apu", "pip install ai-edge-litert-sdk-mediatek"),
        ("xnnpack", "xnnpack has no compiler"),
    ],
)
def test_a_missing_compiler_is_reported_before_converting(convert, monkeypatch, target, message):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    for module in ("arm.vela", "mediatek.compiler"):
        monkeypatch.setattr(f"npubridge.targets.{module}.find_spec", lambda _: None)
    finished = convert(target)
    assert (finished.status, os.listdir()) == (FAILED, ["net.onnx"])
    assert message in finished.err
    assert "Reading" not in finished.err


def test_the_edge_tpu_has_no_accelerators_to_choose(edgetpu):
    with pytest.raises(ConversionError, match="has one accelerator"):
        vendor.Compiler(get_target("edgetpu"), "ethos-u55-32")


PLUGIN = """
import sys
from dataclasses import replace
from npubridge import CompilerOutcome, Toolchain, get_target, register_target

COPY = "import shutil, sys; shutil.copy(*sys.argv[1:]); print('left: LOGISTIC')"

class Acme(Toolchain):
    name, suffix = "acme", "_acme"

    @classmethod
    def find(cls):
        return [sys.executable, "-c", COPY]

    def flags(self, job):
        return [str(job.model), str(job.output)]

    def read(self, job, printed):
        return CompilerOutcome({printed.split()[-1]: 1}, cycles=7)

def first_version(file, target):
    ops = [replace(op, version=1) if op.name == "LOGISTIC" else op for op in file.operators]
    return replace(file, operators=ops)

register_target(get_target("apu").derive("acme", compiler=Acme, finishing=[first_version]))
"""


def test_a_plugin_supplies_a_compiler_and_a_finishing_step(convert, monkeypatch):
    monkeypatch.setattr("npubridge.targets._REGISTERED", {})
    Path("acme.py").write_text(PLUGIN)
    verdict = convert("acme", "--plugin acme.py").report.compiler
    assert (verdict.compiler, verdict.cpu_ops, verdict.cycles) == ("acme", 1, 7)
    assert not verdict.agrees
    operators = read(Path("-net_acme.tflite").read_bytes(), "").model.operators
    assert [op.version for op in operators if op.name == "LOGISTIC"] == [1]


@needs_vela
def test_a_compiler_may_be_named_or_taken_away():
    named = get_target("apu").derive("mine", compiler="vela")
    assert named.compiler == get_target("ethos-u").compiler == "vela"
    assert vendor.Compiler(named).output_for(Path("a.tflite")).name == "a_vela.tflite"
    with pytest.raises(ConversionError, match="has no compiler"):
        vendor.Compiler(get_target("ethos-u").derive("mine", compiler=None))
    with pytest.raises(ConversionError, match="must subclass Toolchain"):
        named.derive("other", compiler=print)
