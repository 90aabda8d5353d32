"""Old bundles open; damaged and newer ones are refused in plain words."""

import io
import json
import random
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from npubridge.validation.runner.errors import SetupError
from npubridge.validation.runner.model import Model

PASSED, SETUP_FAILED = 0, 2
VERSION_1 = Path(__file__).with_name("version_1.pyz")


def manifest_of(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return json.loads(archive.read("manifest.json"))


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def test_a_version_1_bundle_opens(validate):
    """Never regenerate this file: it stands for the bundles that users have kept."""
    status, report = validate(VERSION_1)
    assert manifest_of(VERSION_1)["version"] == 1
    assert (status, report["model"], report["samples"]) == (PASSED, "the compiled model", 2)
    assert report["outputs"][0]["float_snr_db"]["device"] > 25


def test_todays_script_opens_a_version_1_bundle_on_every_board(python, on_device):
    script = Path(__file__).parents[2] / "tools" / "validate_on_device.py"
    status, report = on_device(python, script, VERSION_1)
    assert (status, report["samples"]) == (PASSED, 2)


def test_a_newer_bundle_is_refused(case, repack, validate):
    status, report = validate(repack(case.bundle, {"manifest.json": '{"version": 3}'}))
    assert status == SETUP_FAILED
    assert "bundle format 3" in report["error"]


def test_mutated_bundles_are_refused_or_intact(validate, tmp_path):
    content, generator, path = VERSION_1.read_bytes(), random.Random(0), tmp_path / "mutant.pyz"
    intact = validate(VERSION_1)[1]
    refused = 0
    for trial in range(150):
        mutant = bytearray(content)
        # The directory at the end has no checksum, so it gets a share of its own.
        place = generator.randrange(len(content) - 500 if trial % 2 else 0, len(content))
        if trial % 5 == 0:
            del mutant[place : place + generator.choice([1, 40, len(content)])]
        else:
            mutant[place] ^= 1 << generator.randrange(8)
        path.write_bytes(mutant)
        status, report = validate(path)
        if status == PASSED:  # The change hit a date or the like.
            assert (report["model"], report["outputs"]) == (intact["model"], intact["outputs"])
        else:
            assert status == SETUP_FAILED
            assert "is damaged" in report["error"]
            refused += 1
    assert refused > 75


def test_a_mutated_model_is_read_or_refused():
    """A sound zip may hold a damaged model, which the runner reads without a library."""
    with zipfile.ZipFile(VERSION_1) as archive:
        content = archive.read("model.tflite")
    generator, refused = random.Random(0), 0
    for _ in range(500):
        mutant = bytearray(content)
        mutant[generator.randrange(len(mutant))] = generator.choice([0, 1, 127, 128, 255])
        try:
            Model(bytes(mutant), "the model")
        except SetupError:
            refused += 1
    assert 50 < refused < 450


@pytest.mark.parametrize(
    "change",
    [
        {"model.tflite": None},
        {"model.tflite": b"\xff\xff\0\0TFL3"},
        {"manifest.json": "[]"},
        {"expected/1.npy": None},
        {"expected/1.npy": npy(np.zeros((3, 1, 5), np.int8))},
        {"inputs/0.npy": npy(np.zeros((4, 1, 8, 10, 3), np.float32))},
    ],
    ids=["no model", "bad model", "bad manifest", "no output", "too few", "wrong type"],
)
def test_an_inconsistent_bundle_is_refused(case, repack, validate, change):
    status, report = validate(repack(case.bundle, change))
    assert status == SETUP_FAILED
    assert "is damaged" in report["error"]


@pytest.mark.parametrize(
    "change",
    [{"rounding": []}, {"rounding": [{"max_steps": 1e999, "rms_steps": 1}] * 2}, {"checksums": 7}],
)
def test_a_bad_manifest_is_refused(case, repack, validate, change):
    manifest = json.dumps(manifest_of(case.bundle) | change)
    status, report = validate(repack(case.bundle, {"manifest.json": manifest}))
    assert status == SETUP_FAILED
    assert "is damaged" in report["error"]


class _TouchesFileWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_pickle_is_loaded(case, repack, validate, tmp_path):
    pickled = np.array([_TouchesFileWhenLoaded(tmp_path / "loaded")])
    np.savez(tmp_path / "pickled.npz", image=pickled)
    assert validate(repack(case.bundle, {"inputs/0.npy": npy(pickled)}))[0] == SETUP_FAILED
    assert validate(case.model, tmp_path / "pickled.npz")[0] == SETUP_FAILED
    assert not (tmp_path / "loaded").exists()


def test_a_bundle_finds_its_own_damage(case, python, on_device, tmp_path):
    content = bytearray(case.bundle.read_bytes())
    content[content.index(b"model.tflite") + 500] ^= 1
    (tmp_path / "damaged.pyz").write_bytes(content)
    status, report = on_device(python, "damaged.pyz")
    assert status == SETUP_FAILED
    assert "is damaged" in report["error"]


def test_python_explains_a_bundle_too_short_to_start(case, python, tmp_path):
    (tmp_path / "short.pyz").write_bytes(case.bundle.read_bytes()[:-1000])
    finished = subprocess.run([python, tmp_path / "short.pyz"], capture_output=True, text=True)
    assert finished.returncode == 1
    assert "This bundle is cut short or damaged" in finished.stderr
