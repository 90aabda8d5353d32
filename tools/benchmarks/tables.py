"""The measurements as Markdown."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass
class Figures:
    """One converter's file of one model. What was not measured is None."""

    converter: str
    snr_db: float | None = None
    ms: float | None = None
    cycles: int | None = None
    megabytes: float | None = None
    npu_share: float | None = None
    seconds: float | None = None  # of the conversion
    peak_megabytes: float | None = None
    failure: str = ""


@dataclass(frozen=True)
class Comparison:
    model: str
    own: Figures
    peers: Sequence[Figures]
    accelerator: str | None = None  # that Vela compiled for

    def most_accurate(self) -> tuple[float, str] | None:
        known = [(peer.snr_db, peer.converter) for peer in self.peers if peer.snr_db is not None]
        return max(known, key=lambda each: each[0], default=None)

    def ratio(self, cost: str) -> tuple[float, str] | None:
        """npubridge's time, cycles or size over the lowest of any peer, and that peer's name."""
        own = getattr(self.own, cost)
        known = [(getattr(p, cost), p.converter) for p in self.peers if getattr(p, cost)]
        if not own or not known:
            return None
        lowest, name = min(known)
        return own / lowest, name


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows of cells by heading. A column with nothing in it is left out."""
    headings = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [headings, *([_plain(row[key]) for key in headings] for row in rows)]
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|---" * len(headings) + "|", *text[1:]])


def _plain(text: str) -> str:
    return re.sub(r"[\\|<*`[]", r"\\\g<0>", " ".join(text.split()))


def _number(value: float | None, digits: int, unit: float = 1) -> str:
    return "" if value is None else f"{value / unit:.{digits}f}"


def _named(figure: tuple[float, str] | None, digits: int) -> str:
    return f"{figure[0]:.{digits}f} ({figure[1]})" if figure else ""


def _cycles(each: Comparison, file: Figures) -> str:
    was_compiled = each.accelerator and not file.failure
    return _number(file.cycles, 2, 1e6) or ("Does not fit" if was_compiled else "")


def comparison_row(each: Comparison) -> dict[str, str]:
    own = each.own
    none_fits = each.accelerator and each.peers and not any(peer.cycles for peer in each.peers)
    cycles = "No peer fits" if none_fits else _named(each.ratio("cycles"), 2)
    return {
        "Model": each.model,
        "dB": _number(own.snr_db, 1),
        "Best peer's dB": _named(each.most_accurate(), 1),
        "ms": _number(own.ms, 2),
        "Time over the fastest peer's": _named(each.ratio("ms"), 2),
        "Million cycles": _cycles(each, own),
        "Cycles over the best peer's": cycles,
        "Work on the NPU, %": _number(own.npu_share, 1, 0.01),
        "MB": _number(own.megabytes, 2),
        "Size over the smallest peer's": _named(each.ratio("megabytes"), 2),
    }


def summary(comparisons: Sequence[Comparison]) -> str:
    """Each mean with its median, since a few models can move a mean far."""
    gains = [
        each.own.snr_db - best[0]
        for each in comparisons
        if (best := each.most_accurate()) and each.own.snr_db is not None
    ]
    lines = []
    if gains:
        mean, median = statistics.mean(gains), statistics.median(gains)
        text = f"dB above the best peer: mean {mean:z.1f}, median {median:z.1f}"
        lines.append((text, len(gains)))
    for cost, label in (("ms", "Time"), ("cycles", "Cycle"), ("megabytes", "Size")):
        if ratios := [found[0] for each in comparisons if (found := each.ratio(cost))]:
            mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
            text = f"{label} ratio: geometric mean {mean:.2f}, median {median:.2f}"
            lines.append((text, len(ratios)))
    return "\n".join(f"- {text}, over {n} model{'s' * (n > 1)}." for text, n in lines)


def report(comparisons: Sequence[Comparison]) -> str:
    """npubridge beside the best peers, the averages, and then every file on a row of its own."""
    files = [
        {
            "Model": each.model,
            "Converter": file.converter,
            "dB": _number(file.snr_db, 1),
            "ms": _number(file.ms, 2),
            "Million cycles": _cycles(each, file),
            "MB": _number(file.megabytes, 2),
            "Conversion, s": _number(file.seconds, 1),
            "Peak memory, MB": _number(file.peak_megabytes, 0),
            "Failure": file.failure[:200],
        }
        for each in comparisons
        for file in (each.own, *each.peers)
    ]
    parts = [table(list(map(comparison_row, comparisons))), summary(comparisons), table(files)]
    return "\n\n".join(filter(None, parts))
