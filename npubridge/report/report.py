"""The report, and its versioned JSON form."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from npubridge.errors import ConversionError
from npubridge.files import write_atomically
from npubridge.report.data import (
    CompilerVerdict,
    Findings,
    MemoryUse,
    OpEntry,
    PortEntry,
    Provenance,
    RuleEntry,
    Step,
    TensorEntry,
)
from npubridge.report.page import page
from npubridge.report.text import summary

VERSION = 3  # each only adds keys to the one before, and these have defaults
_ENTRIES: dict[str, type] = {
    "inputs": PortEntry,
    "outputs": PortEntry,
    "ops": OpEntry,
    "fusions": RuleEntry,
    "rewrites": RuleEntry,
    "steps": Step,
}


class Report(Findings):
    """What a conversion did. It prints as a summary, and saves as JSON or as a page."""

    def __repr__(self) -> str:
        return summary(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page if the name ends in .html or .htm, and JSON otherwise."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        write_atomically(path, (self.to_html() if is_page else self.to_json()).encode())

    def to_html(self) -> str:
        """One page that needs no other file, no network and no script."""
        return page(self)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1, allow_nan=False)

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) not in range(1, VERSION + 1):
                raise ConversionError(
                    f"the report has format version {version!r}, and this npubridge reads "
                    f"1 to {VERSION}. Upgrade npubridge."
                )
            return _report(fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ConversionError(f"this is not a whole npubridge report: {error!r}.") from error


def _report(fields: dict[str, Any]) -> Report:
    for key, kind in _ENTRIES.items():
        fields[key] = tuple(kind(**_frozen(entry)) for entry in fields[key])
    if verdict := fields["compiler"]:
        fields["compiler"] = CompilerVerdict(**_frozen(verdict))
    if memory := fields.get("memory"):
        peak = tuple(TensorEntry(**_frozen(entry)) for entry in memory["peak_tensors"])
        fields["memory"] = MemoryUse(**memory | {"peak_tensors": peak})
    if provenance := fields.get("provenance"):
        fields["provenance"] = Provenance(**provenance)
    fields["signatures"] = {k: _report(part) for k, part in fields.get("signatures", {}).items()}
    return Report(**_frozen(fields))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(each) if isinstance(each, list) else each for key, each in fields.items()}
