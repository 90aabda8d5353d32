import configparser
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each source folder, and where it is installed.
FOLDERS = {
    "npubridge": "npubridge",
    "converters": "npubridge/converters",
    "layout": "npubridge/layout",
}


def package_files():
    """Every source and data file on disk, by the path that it has once installed."""
    files = set()
    for folder, installed in FOLDERS.items():
        # os.walk does not follow the links from npubridge/ to the other two folders.
        for parent, _, names in os.walk(ROOT / folder):
            place = installed / Path(parent).relative_to(ROOT / folder)
            if "__pycache__" not in place.parts:
                files |= {place / name for name in names if not name.startswith(".")}
    return files


def run_python(*arguments, **options):
    finished = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, **options
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The unpacked wheel, built by way of an sdist from a copy of the tree."""
    folder = tmp_path_factory.mktemp("packaging")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, folder / "tree", symlinks=True, ignore=leftovers)
    run_python("-m", "build", "--no-isolation", "--outdir", folder, folder / "tree", cwd=folder)
    shutil.rmtree(folder / "tree")
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "installed")
    return folder / "installed"


def test_setup_cfg_lists_exactly_the_packages_on_disk():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    on_disk = {".".join(path.parent.parts) for path in package_files() if path.suffix == ".py"}
    assert set(config["options"]["packages"].split()) == on_disk


def test_the_wheel_holds_every_source_and_data_file(installed):
    files = (path for path in (installed / "npubridge").rglob("*") if path.is_file())
    shipped = {path.relative_to(installed) for path in files}
    assert shipped == package_files()
    assert Path("npubridge/py.typed") in shipped


def test_the_sdist_holds_what_the_tests_read(installed):
    (sdist,) = installed.parent.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        shipped = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    on_disk = [path for folder in ("docs", "tests", "tools") for path in (ROOT / folder).rglob("*")]
    needed = {path.relative_to(ROOT) for path in on_disk if "__pycache__" not in path.parts}
    needed |= {Path("README.md"), Path("CONTRIBUTING.md"), Path("pyproject.toml")}
    assert {path for path in needed - shipped if (ROOT / path).is_file()} == set()


def test_every_dependency_has_a_lower_bound():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert [
        line for line in config["options"]["install_requires"].split() if ">=" not in line
    ] == []


def test_the_wheel_has_one_name_at_top_level(installed):
    names = [path.name for path in installed.iterdir() if path.suffix != ".dist-info"]
    assert names == ["npubridge"]


DEMO_FROM_THE_WHEEL = """
import sys
import tarfile
from importlib.metadata import Distribution
from pathlib import Path

installed = Path(sys.argv[1])
sys.path.insert(0, str(installed))
(command,) = Distribution.at(next(installed.glob("*.dist-info"))).entry_points.select(
    group="console_scripts", name="npubridge"
)
assert command.load()(["demo"]) == 0
# An editable install of the checkout must not have stood in for a missing module.
for name, module in sys.modules.items():
    if name.split(".")[0] == "npubridge":
        assert Path(module.__file__).is_relative_to(installed), module
"""


def test_the_demo_runs_from_the_wheel_outside_the_checkout(installed, tmp_path):
    finished = run_python("-B", "-c", DEMO_FROM_THE_WHEEL, installed, cwd=tmp_path)
    assert "accuracy on 500 held-out images" in finished.stdout
