"""LiteRT's plugin for MediaTek, which compiles through MediaTek's SDK."""

import sys
from importlib.util import find_spec
from pathlib import Path

from npubridge.errors import ConversionError
from npubridge.targets.toolchain import Job, Run, Toolchain


class MediaTekPlugin(Toolchain):
    name = "MediaTek's LiteRT plugin"
    suffix = "_mediatek"
    if_missing = "needs MediaTek's SDK. Install it: pip install ai-edge-litert-sdk-mediatek."

    @classmethod
    def find(cls) -> list[str] | None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("aot.py"))]
        return command if find_spec("ai_edge_litert_sdk_mediatek") else None

    def accelerator_flags(self) -> list[str]:
        if not (chip := self.accelerator or self.default):
            raise ConversionError(f"{self.name} needs the chip, as in --accelerator mt8188.")
        return ["--soc", chip]

    def check(self, run: Run) -> None:
        run(["--version"])  # It checks the values before this flag, and stops there.

    def flags(self, job: Job) -> list[str]:
        return ["--output", str(job.output), str(job.model)]
