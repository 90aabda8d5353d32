"""A command around LiteRT's ahead-of-time compiler for MediaTek, which has only a Python API.

It runs as a process of its own, so that it fails as the other vendors' compilers do.
"""

import argparse
import os
from importlib import import_module
from pathlib import Path

from ai_edge_litert.aot import aot_compile
from ai_edge_litert.aot.vendors.mediatek import target


def main() -> None:
    chips = [chip.value.lower() for chip in target.SocModel if chip != target.SocModel.ALL]
    parser = argparse.ArgumentParser(prog="mediatek")
    parser.add_argument("--soc", required=True, choices=chips)
    parser.add_argument("--version", action="version", version="1")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("model")
    parsed = parser.parse_args()
    chip = target.Target(target.SocModel(parsed.soc.upper()))
    source, output = Path(parsed.model).absolute(), parsed.output.absolute()
    # The plugin looks for MediaTek's library only at this place below the working directory.
    version = chip.recommended_np_version
    sdk = Path(import_module("ai_edge_litert_sdk_mediatek").path_to_sdk_libs(version)).absolute()
    os.chdir(output.parent)
    link = Path(f"external/neuro_pilot/{version}_latest/host/lib")
    link.parent.mkdir(parents=True)
    link.symlink_to(sdk)
    result = aot_compile.aot_compile(
        str(source), output.parent / "compiled", chip, keep_going=False
    )
    (model,) = result.models
    model.save(output, export_only=True)


if __name__ == "__main__":
    main()
