"""`npubridge firmware`: its C files are compiled and run, with the real TFLite Micro behind them.

The C++ files need TFLite Micro's sources. NPUBRIDGE_TFLITE_MICRO names a folder that holds
libtflm.a, and the compiler's flags in a file called `flags`.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from npubridge import convert_subgraph
from npubridge.firmware.arena import OP_NAMES, estimate_arena
from npubridge.validation.runner.model import read_model
from tests.support import Net, random_feeds
from tests.validation.models import frames, integrator

PASSED, CANNOT_RUN, MISMATCH = 0, 2, 3
SLOT = 65536
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-std=c99"]
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.fixture
def micro():
    return pytest.importorskip("tflite_micro").runtime


@pytest.fixture
def firmware(cli, tmp_path):
    def write(case, *arguments):
        folder = tmp_path / f"firmware{len(list(tmp_path.iterdir()))}"
        finished = cli("firmware", case.model, "--samples", case.samples, "-o", folder, *arguments)
        assert finished.status == 0, finished.err
        return folder

    return write


def macro(folder, name):
    return re.search(rf"#define {name} (.+)", (folder / "model.h").read_text())[1]


@pytest.fixture
def self_test(micro):
    """Run the C half of the firmware, on the model and in the arena that it holds."""

    def run(folder, disturb=lambda outputs: None):
        sources = [*folder.glob("*.c"), Path(__file__).with_name("micro_shim.c")]
        path = folder / f"lib{len(list(folder.iterdir()))}.so"
        subprocess.run(
            ["cc", *STRICT, "-shared", "-fPIC", "-I", folder, "-o", path, *sources], check=True
        )
        library = ctypes.CDLL(str(path))
        size = int(macro(folder, "MODEL_DATA_SIZE"))
        data = (ctypes.c_uint8 * size).in_dll(library, "model_data")
        assert ctypes.addressof(data) % 16 == 0
        content = bytes(data)
        interpreter = micro.Interpreter.from_bytes(
            content, arena_size=int(macro(folder, "MODEL_ARENA_SIZE"))
        )
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * SLOT * 4).in_dll(library, "shim_memory"))

        @ctypes.CFUNCTYPE(ctypes.c_int)
        def invoke():
            for index in range(int(macro(folder, "MODEL_INPUT_COUNT"))):
                details = interpreter.get_input_details(index)
                values = memory[index].view(details["dtype"])[: np.prod(details["shape"])]
                interpreter.set_input(values.reshape(details["shape"]), index)
            interpreter.invoke()
            count = int(macro(folder, "MODEL_OUTPUT_COUNT"))
            outputs = [np.array(interpreter.get_output(index)) for index in range(count)]
            disturb(outputs)
            for slot, output in zip(memory, outputs, strict=False):
                slot[: output.nbytes] = output.ravel().view(np.uint8)
            return 0

        ctypes.c_void_p.in_dll(library, "shim_invoke").value = ctypes.cast(
            invoke, ctypes.c_void_p
        ).value
        return library.model_self_test()

    return run


@pytest.fixture(scope="module")
def small(make_case):
    return make_case(target="ethos-u", io_layout="nhwc", io_dtype="int8")


@pytest.fixture(scope="module")
def stream(make_case):
    options = {"state": {"total": "next"}, "constants": {"gain": 0.5}, "io_dtype": "int8"}
    return make_case(integrator(), frames(), target="ethos-u", **options)


def change_a_weight(folder, case):
    """Flip the lowest bit of one weight in the C array."""
    content = case.model.read_bytes()
    buffers = schema.ModelT.InitFromPackedBuf(content, 0).buffers
    weights = max(
        (b.data.tobytes() for b in buffers if b.data is not None and b.data[:1] != ord("{")),
        key=len,
    )
    text = (folder / "model_data.c").read_text()
    byte = list(re.finditer(r"0x(..),", text))[content.index(weights)]
    changed = f"{int(byte[1], 16) ^ 1:02x}"
    (folder / "model_data.c").write_text(text[: byte.start(1)] + changed + text[byte.end(1) :])


def test_the_self_test_passes_until_a_weight_changes(small, firmware, self_test):
    folder = firmware(small)
    assert self_test(folder) == PASSED
    change_a_weight(folder, small)
    assert self_test(folder) == MISMATCH


def test_wrong_outputs_fail_though_the_checksum_holds(small, firmware, self_test, corrupt_weight):
    assert self_test(firmware(small, "--compiled", corrupt_weight(small.model, 2))) == MISMATCH


def test_the_tolerances_are_the_bundles(small, firmware, self_test, validate):
    folder = firmware(small)
    allowed = int(validate(small.bundle)[1]["outputs"][0]["tolerance"]["max_steps"])

    def moving(steps, part):
        def disturb(outputs):
            values = outputs[0].reshape(-1)[part]
            values += np.where(values < 0, steps, -steps).astype(np.int8)

        return disturb

    assert self_test(folder, moving(allowed - 1, slice(1))) == PASSED
    assert self_test(folder, moving(allowed + 2, slice(1))) == MISMATCH
    assert self_test(folder, moving(allowed - 1, slice(None))) == MISMATCH  # by the rms error


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "int16", "io_dtype": "int16"},
        {"target": "xnnpack", "precision": "float32"},
    ],
    ids=["float ports", "int16", "float"],
)
def test_other_types_pass_and_fail(make_case, firmware, self_test, options):
    folder = firmware(make_case(1, **{"target": "ethos-u", "outputs": ["features"]} | options))
    assert self_test(folder) == PASSED

    def spoil(outputs):
        (values,) = outputs
        values.flat[7] = np.nan if values.dtype.kind == "f" else values.flat[7] ^ 0x4000

    assert self_test(folder, spoil) == MISMATCH


def test_a_stream_runs_on_its_own_state(stream, firmware, self_test):
    folder = firmware(stream)
    assert "MODEL_SAMPLE_COUNT 24" in (folder / "model_vectors.h").read_text()
    assert self_test(folder) == PASSED

    def leak(outputs):  # One step is within every tolerance, unless it is fed back.
        outputs[1][outputs[1] > -128] -= 1

    assert self_test(folder, leak) == MISMATCH


def test_the_header_describes_the_ports(small, firmware):
    folder, tensor = firmware(small), read_model(str(small.model)).inputs[0].tensor
    assert macro(folder, "MODEL_INPUT_0_SHAPE") == "{1, 8, 10, 3}"
    assert macro(folder, "MODEL_INPUT_0_TYPE") == "int8_t"
    assert np.float32(macro(folder, "MODEL_INPUT_0_SCALE").rstrip("f")) == np.float32(tensor.scale)
    assert macro(folder, "MODEL_INPUT_0_ZERO_POINT") == f"({tensor.zero_point})"
    assert macro(folder, "MODEL_OUTPUT_1_NAME") == '"scores"'


def test_the_resolver_has_exactly_the_files_ops(small, firmware):
    methods = re.findall(
        r"resolver\.Add(\w+)\(", (firmware(small) / "model_resolver.cc").read_text()
    )
    names = {OP_NAMES[op.code] for op in read_model(str(small.model)).operators}
    assert sorted(m.upper() for m in methods) == sorted(name.replace("_", "") for name in names)


def test_names_from_the_model_stay_text(make_case, make_onnx, firmware, tmp_path):
    name = 'a"; */ ??/\n#error $name %s \\ \u00e97'
    nodes = [helper.make_node("Tanh", ["image"], [name])]
    folder = firmware(
        make_case(make_onnx(nodes, {"image": (1, 3, 8, 10)}, {name: 1}, {})), "--name", "kws"
    )
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "kws_vectors.h"\n'
        'int main(void) { printf("%s%s", KWS_OUTPUT_0_NAME, kws_test_outputs[0].name); }\n'
    )
    subprocess.run(["cc", *STRICT, "-c", *folder.glob("*.c")], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-I", folder, "main.c", "kws_vectors.o"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == 2 * name


def branching_net():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 24, 20), 3, 16, 3, p=1))
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(x), 16, 16))
    joined = net.Concat(net.Mul(x, gate), net.conv(x, 16, 16, 3, p=1, group=16), axis=1)
    return net.model(net.ConvTranspose(joined, net.normal(32, 4, 2, 2), strides=[2, 2]), gate)


def attention_net():
    net = Net()
    x = net.input(1, 40, 48)
    query, key = (net.MatMul(x, net.normal(48, 48, scale=0.1)) for _ in range(2))
    weights = net.Softmax(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])))
    return net.model(net.MatMul(weights, x))


def wide_net():
    net = Net()
    return net.model(net.conv(net.input(1, 2000, 3, 3), 2000, 2000, 3, group=2000))


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("make_net", [branching_net, attention_net, wide_net])
def test_the_estimated_arena_is_enough_and_not_much_more(
    micro, make_net, precision, tmp_path, capfd
):
    source, path = make_net(), tmp_path / "net.tflite"
    options = {"calibration": random_feeds(source, 4), "precision": precision, "effort": "fast"}
    convert_subgraph(source, "ethos-u", **options).save(path)
    size = estimate_arena(read_model(str(path)))
    micro.Interpreter.from_file(str(path), arena_size=size).print_allocations()
    assert size <= 1.15 * int(re.search(r"total (\d+) bytes", capfd.readouterr().err)[1])


def test_velas_file_is_embedded_with_velas_memory_plan(small, firmware, tmp_path):
    pytest.importorskip("ethosu.vela")
    vela = [sys.executable, "-m", "ethosu.vela", small.model, "--output-dir", tmp_path / "vela"]
    subprocess.run(vela, check=True, capture_output=True)
    compiled = tmp_path / "vela" / "net_vela.tflite"
    folder = firmware(small, "--compiled", compiled)
    assert "resolver.AddEthosU()" in (folder / "model_resolver.cc").read_text()
    embedded = "".join(re.findall(r"0x(..),", (folder / "model_data.c").read_text()))
    assert bytes.fromhex(embedded) == compiled.read_bytes()
    model = read_model(str(compiled))
    scratch = model.tensors[model.operators[0].inputs[2]].nbytes
    assert scratch < int(macro(folder, "MODEL_ARENA_SIZE")) < 1.2 * scratch + 2048


def test_what_tflite_micro_cannot_run_is_refused(make_case, make_onnx, cli, tmp_path):
    power = make_onnx(
        [helper.make_node("Pow", ["image", "image"], ["y"], "power")],
        {"image": (1, 3, 8, 10)},
        {"y": 1},
        {},
    )
    for case, message in (
        (
            make_case(power, {"image": np.ones((2, 3, 8, 10))}, precision="float32"),
            "POW (at 'power')",
        ),
        (
            make_case(1, target="apu", precision="uint8", io_dtype="uint8"),
            "CONV_2D from uint8 to uint8",
        ),
    ):
        finished = cli("firmware", case.model, "--samples", case.samples, "-o", tmp_path / "out")
        assert (finished.status, (tmp_path / "out").exists()) == (CANNOT_RUN, False)
        assert message in finished.err


def test_a_file_that_fails_in_tflite_micro_is_refused(small, edit_model, micro, cli, tmp_path):
    def drop_scales(model):
        graph = model.subgraphs[0]
        graph.tensors[graph.operators[0].inputs[1]].quantization = None

    arguments = ("--samples", small.samples, "--compiled", edit_model(small.model, drop_scales))
    finished = cli("firmware", small.model, *arguments, "-o", tmp_path / "out")
    assert (finished.status, "TFLite Micro cannot run" in finished.err) == (CANNOT_RUN, True)


def test_bad_arguments_lose_nothing(small, cli):
    before = small.model.read_bytes()
    for arguments, message in (
        (["--name", "a-b"], "--name"),
        (["-o", small.model], "not a folder"),
    ):
        finished = cli("firmware", small.model, "--samples", small.samples, *arguments)
        assert (finished.status, message in finished.err) == (CANNOT_RUN, True)
    assert small.model.read_bytes() == before


@pytest.mark.skipif(
    "NPUBRIDGE_TFLITE_MICRO" not in os.environ, reason="needs TFLite Micro's sources"
)
def test_the_whole_program_builds_and_gives_its_verdict(stream, firmware):
    built, folder = Path(os.environ["NPUBRIDGE_TFLITE_MICRO"]), firmware(stream)
    subprocess.run(["cc", "-c", *folder.glob("*.c")], cwd=folder, check=True)
    command = ["c++", *(built / "flags").read_text().split(), "-DSELF_TEST_MAIN"]
    inputs = [*folder.glob("*.cc"), *folder.glob("*.o"), built / "libtflm.a"]
    subprocess.run([*command, *inputs], cwd=folder, check=True)
    finished = subprocess.run([folder / "a.out"], capture_output=True, text=True)
    assert (finished.returncode, "self-test PASSED: 24" in finished.stderr) == (PASSED, True)


def test_the_manuals_example_compiles(small, firmware):
    folder, page = firmware(small), Path(__file__).parents[2] / "docs/firmware.md"
    (folder / "example.c").write_text(re.search(r"```c\n(.*?)```", page.read_text(), re.DOTALL)[1])
    subprocess.run(["cc", *STRICT, "-c", "example.c"], cwd=folder, check=True)
    assert [
        path.name for path in folder.glob("model*") if f"`{path.name}`" not in page.read_text()
    ] == []
