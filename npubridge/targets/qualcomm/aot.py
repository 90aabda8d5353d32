"""A command around LiteRT's ahead-of-time compiler for Qualcomm.

It may run in a Python that has Qualcomm's libraries but not npubridge.
"""

import argparse
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import ai_edge_litert
from ai_edge_litert.aot.vendors.qualcomm import target


def _libraries() -> str:
    if root := os.environ.get("QAIRT_SDK_ROOT"):
        return f"{root}/lib/x86_64-linux-clang"
    if find_spec("ai_edge_litert_sdk_qualcomm"):
        return str(import_module("ai_edge_litert_sdk_qualcomm").path_to_sdk_libs())
    if find_spec("onnxruntime_qnn"):
        return str(import_module("onnxruntime_qnn").LIB_DIR_FULL_PATH)
    sys.exit(f"{sys.executable} lacks Qualcomm's libraries. Install onnxruntime-qnn in it.")


def main() -> int:
    chips = [chip.value.lower() for chip in target.SocModel if chip != target.SocModel.ALL]
    parser = argparse.ArgumentParser(prog="qualcomm", allow_abbrev=False)
    parser.add_argument("--soc", required=True, choices=chips)
    parser.add_argument("--version", action="version", version="1")
    parser.add_argument("--output", required=True)
    parser.add_argument("--model", required=True)
    parsed, others = parser.parse_known_args()
    litert = Path(ai_edge_litert.__file__).parent
    flags = {"cmd": "apply", "model": parsed.model, "o": parsed.output}
    flags |= {"soc_manufacturer": "Qualcomm", "soc_model": parsed.soc.upper()}
    flags["libs"] = litert / "vendors/qualcomm/compiler"
    path = [_libraries(), str(litert), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    finished = subprocess.run(
        [litert / "tools/apply_plugin_main", *(f"--{k}={v}" for k, v in flags.items()), *others],
        env={**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(path)},
        capture_output=True,
        errors="replace",
    )
    # The log has thousands of lines, and ends with its cleaning up.
    log = f"{finished.stderr}\n{finished.stdout}".splitlines()
    telling = (line.strip() for line in log if re.search("ERROR|SDK version", line))
    print(*dict.fromkeys(telling), sep="\n")
    return finished.returncode


if __name__ == "__main__":
    sys.exit(main())
