import ast
from pathlib import Path

import npubridge

PACKAGE = Path(npubridge.__file__).parent
PAGE = Path(__file__).parents[1] / "docs/architecture.md"
# Each may import only from the rows above its own.
ORDER = [
    ("errors", "limits"),
    ("files", "plugins"),
    ("ir",),
    ("tflite", "samples"),
    ("frontend",),
    ("converters",),
    ("fusions",),
    ("layout",),
    ("lowering",),
    ("targets",),
    ("quantize",),
    ("report",),
    ("result",),
    ("pipeline",),
    ("api",),
    ("segments", "validation", "demo"),
    ("cli",),
]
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


def test_the_manual_shows_the_order():
    shown = " ".join(PAGE.read_text().split())
    assert " < ".join(", ".join(row) for row in ORDER[2:]) in shown


def test_the_package_has_few_loose_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10
