"""Joining the runner's modules into the one file that a board runs."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

from npubridge.validation import runner
from npubridge.validation.runner.errors import SETUP_FAILED

_TEMPLATE = '''#!/usr/bin/env python3
# Generated from npubridge/validation/runner/ by tools/make_device_script.py. Do not edit.
"""Check that a .tflite model computes on this device what it computes on the desktop.

This file needs Python 3.7 or newer, numpy, and one of tflite-runtime and ai-edge-litert.
"""

{imports}

try:
    import numpy as np
except ImportError as _error:
    print(f"cannot validate: numpy does not load ({{_error}}). Install it.", file=sys.stderr)
    sys.exit({status})


{modules}


if __name__ == "__main__":
    sys.exit(main())
'''


def standalone_script() -> str:
    """The text of tools/validate_on_device.py, which is also the __main__.py of every bundle."""
    bodies: dict[str, str] = {}
    needs: dict[str, list[str]] = defaultdict(list)
    modules: set[str] = set()
    members: dict[str, set[str]] = defaultdict(set)
    for path in sorted(Path(runner.__file__).parent.glob("[!_]*.py")):
        text = path.read_text(encoding="utf-8")
        docstring, *statements = ast.parse(text).body
        imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif node.level:
                needs[path.stem].append(str(node.module))
            else:
                members[str(node.module)] |= {alias.name for alias in node.names}
        code = text.splitlines()[[docstring, *imports][-1].end_lineno :]
        bodies[path.stem] = f"# {path.name}\n\n" + "\n".join(code).strip()

    lines = [f"from {name} import {', '.join(sorted(members[name]))}" for name in sorted(members)]
    lines[1:1] = [f"import {name}" for name in sorted(modules - {"numpy"})]  # After __future__.
    ordered = TopologicalSorter({name: needs[name] for name in bodies}).static_order()
    return _TEMPLATE.format(
        imports="\n".join(lines),
        status=SETUP_FAILED,
        modules="\n\n\n".join(bodies[name] for name in ordered),
    )
