import ast
import re
from pathlib import Path

import npubridge

PACKAGE = Path(npubridge.__file__).parent
PAGE = Path(__file__).parents[1] / "docs/architecture.md"
# The manual states the order, as "a < b, c < d". Each may import only from those to its left.
SHOWN = re.search(r"(?m)^ir <[^`]*", PAGE.read_text())[0]
FIRST = "__version__, errors, limits, progress < files, plugins"
ORDER = [re.findall(r"\w+", row) for row in f"{FIRST} < {SHOWN}".split("<")]
ROW = {name: index for index, row in enumerate(ORDER) for name in row}


def modules():
    for entry in PACKAGE.iterdir():
        if not entry.name.startswith(("_", ".")) and entry.name != "py.typed":
            for path in entry.rglob("*.py") if entry.is_dir() else [entry]:
                yield entry.stem, path


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, second, *_ = f"{prefix}{alias.name}.".split(".")
                if top == "npubridge":
                    yield npubridge._HOMES.get(second, second).split(".")[0]


def test_imports_point_one_way():
    backwards = [
        f"{path} imports {other}"
        for own, path in modules()
        for other in imported(path)
        if other != own and ROW.get(other, -1) >= ROW[own]
    ]
    assert not backwards


def test_no_module_is_over_500_lines():
    lengths = {path: len(path.read_text().splitlines()) for _, path in modules()}
    assert {path: length for path, length in lengths.items() if length > 500} == {}


def test_the_package_has_few_loose_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10
