"""`--config` and `--version`."""

import json
from pathlib import Path

import pytest

import npubridge

CONFIG = """
model = "net.onnx"
output = "out.tflite"
target = "edgetpu"
calibration = "samples.npy"
effort = "fast"
shapes = { image = [1, 3, 6, 8] }
io-layout = "nhwc"
mean = [1, 2, 3]
keep_float = ["gate", "wave"]

[io_dtype]
image = "uint8"

[inspect]
ops = true
"""
FLAGS = (
    "-t edgetpu --effort fast --io-layout nhwc --mean 1,2,3 --keep-float gate --keep-float wave "
    "--io-dtype image=uint8"
)


@pytest.fixture
def configured(cli):
    def run(line, text=CONFIG):
        Path("c.toml").write_text(text)
        return cli(f"{line} --config c.toml")

    return run


def test_a_config_gives_the_file_of_the_same_flags(cli, convert, configured):
    assert cli(f"{convert} {FLAGS} -o flags.tflite").status == configured("convert").status == 0
    assert Path("out.tflite").read_bytes() == Path("flags.tflite").read_bytes()


def test_flags_override_and_check_reads_the_file_of_convert(configured):
    flags = "-t apu net.onnx --keep-float conv --io-dtype wave:0=float16 --report r.json"
    assert configured(f"check {flags}").status == 0
    report = json.loads(Path("r.json").read_text())
    assert (report["target"], report["model"]) == ("apu", "net.onnx")
    assert [p["dtype"] for p in report["inputs"] + report["outputs"]] == ["uint8", "float16"]
    types = {op["op"]: op["dtype"] for op in report["ops"]}
    assert (types["CONV_2D"], types["LOGISTIC"]) == ("float32", "int8")
    assert not Path("out.tflite").exists()


def test_a_flag_undoes_a_switch(configured):
    text = f"strict = true\n{CONFIG}"
    assert "strict mode" in configured("check", text).err
    assert configured("check --no-strict", text).status == 0


def test_each_command_takes_its_own_table(cli, convert, configured):
    cli(f"{convert} --effort fast")
    text = """
        [inspect]
        file = "out.tflite"
        ops = true
        [bundle]
        samples = "samples.npy"
        count = 2
        [validate]
        file = "check.pyz"
        delegate = "none"
        runs = 1
        json = true
        [ops]
        framework = "paddle"
    """
    assert "    1 npu " in configured("inspect", text).out
    assert "2 sample(s)" in configured("bundle out.tflite", text).out
    assert json.loads(configured("validate", text).out)["status"] == "passed"
    assert {line.split()[0] for line in configured("ops", text).out.splitlines()} <= {
        "paddle",
        "any",
    }
    assert "--count needs --samples" in configured("validate", 'file = "check.pyz"\ncount = 2').err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('presicion = "int16"', "has no option 'presicion'. The nearest is 'precision'"),
        ('[convert]\ncalibraton = "x"', "The nearest is 'calibration'"),
        ('strict = "no"', "give true or false"),
        ("weight_bits = 4.5", "'weight_bits' cannot be 4.5"),
        ("effort = true", "give a string or a number"),
        ('report = "r.txt"', "must end in .html or .json"),
        ('output = "a\\u0000"', "null character"),
        ("target = apu", "not valid TOML"),
        (CONFIG.replace("out.tflite", "c.toml"), "would replace another file"),
    ],
)
def test_a_bad_config_is_explained_and_kept(configured, text, message):
    finished = configured("convert", text)
    assert finished.status == 2
    assert message in finished.err
    assert Path("c.toml").read_text() == text


def test_what_neither_gives_is_still_required(cli, configured):
    assert "required: --output" in configured("convert", 'model = "net.onnx"').err
    assert "cannot read absent.toml" in cli("convert --config absent.toml").err


def test_version(cli):
    assert cli("--version").out == f"npubridge {npubridge.__version__}\n"
