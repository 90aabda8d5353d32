"""A command around LiteRT's ahead-of-time compiler for MediaTek, which has only a Python API.

It runs as a process of its own, so that it fails as the other vendors' compilers do.
"""

import argparse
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
    result = aot_compile.aot_compile(
        parsed.model, parsed.output.parent / "compiled", chip, keep_going=False
    )
    (model,) = result.models
    model.save(parsed.output, export_only=True)


if __name__ == "__main__":
    main()
