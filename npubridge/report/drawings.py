"""The page's pictures: placement and error along the file's ops, and the graph's edges."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from npubridge.report.data import OpEntry
from npubridge.report.markup import tag
from npubridge.report.text import place_of

_LEFT, _WIDTH = 52, 1000
_LANES = {"npu": 4, "cpu": 26, "boundary": 26}
_LANE_HEIGHT = 18
_CHART_TOP, _CHART_HEIGHT = 66, 160
_TOP_DB = 80  # exact ops lie far above, and would flatten the rest
_ROW = 24  # as in page.css
_TRACK, _TRACKS_WIDTH = 12, 144


def timeline(ops: Sequence[OpEntry], first: int) -> Element:
    """Each op has a column, which shows its device and its error, and links to its row.

    `first` is the number of the first op's row.
    """
    step = (_WIDTH - _LEFT) / max(len(ops), 1)
    measured = any(op.snr_db is not None for op in ops)
    bottom = _CHART_TOP + _CHART_HEIGHT if measured else _LANES["cpu"] + _LANE_HEIGHT
    spacing = _round_up(len(ops) / 12)
    ticks = range(-first % spacing, len(ops), spacing)
    return tag(
        "svg.timeline",
        _lanes(ops, step, bottom),
        _errors(ops, step) if measured else None,
        (
            tag("text.tick", str(first + i), x=_LEFT + (i + 0.5) * step, y=bottom + 16)
            for i in ticks
        ),
        (
            tag(
                "a",
                tag("title", _hint(first + index, op)),
                tag("rect.column", x=_LEFT + index * step, width=step, height=bottom),
                href=f"#op{first + index}",
                tabindex=-1,
            )
            for index, op in enumerate(ops)
        ),
        viewBox=f"0 0 {_WIDTH + 12} {bottom + 22}",
        role="img",
        aria_label="The device and the error of each op, in the order of the file",
    )


def _round_up(value: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(max(value, 1)))
    return int(next(m * power for m in (1, 2, 5, 10) if m * power >= value))


def _hint(index: int, op: OpEntry) -> str:
    error = f"{op.snr_db} dB so far, {op.own_snr_db} dB alone" if op.snr_db is not None else None
    return "\n".join(filter(None, [f"#{index} {op.op}", place_of(op), op.reason, error]))


def _lanes(ops: Sequence[OpEntry], step: float, bottom: int) -> Iterator[Element]:
    for device in ("npu", "cpu"):
        y = _LANES[device]
        yield tag("text.label", device.upper(), x=_LEFT - 8, y=y + 13)
        yield tag("rect.lane", x=_LEFT, y=y, width=_WIDTH - _LEFT, height=_LANE_HEIGHT)
    start = 0
    for device, run in groupby(op.device for op in ops):
        count, x, y = len(list(run)), _LEFT + start * step, _LANES[device]
        width = max(count * step, 1.5)  # One op in a thousand must still show.
        if device == "cpu":
            yield tag("rect.band", x=x, y=y, width=width, height=bottom - y)
        yield tag(f"rect.{device}", x=x, y=y, width=width, height=_LANE_HEIGHT)
        start += count


def _errors(ops: Sequence[OpEntry], step: float) -> Iterator[Element]:
    figures = [db for op in ops for db in (op.snr_db, op.own_snr_db) if db is not None]
    low = -20 if min(figures) < 0 else 0

    def height(db: float) -> float:
        return _CHART_TOP + _CHART_HEIGHT * (_TOP_DB - min(max(db, low), _TOP_DB)) / (_TOP_DB - low)

    for db in range(low, _TOP_DB + 1, 20):
        yield tag("path.grid", d=f"M{_LEFT} {height(db):.1f}H{_WIDTH}")
        yield tag("text.label", f"{db} dB", x=_LEFT - 8, y=height(db) + 4)
    points = []
    for index, op in enumerate(ops):
        x = _LEFT + (index + 0.5) * step
        if op.snr_db is not None:
            points.append(f"{x:.1f},{height(op.snr_db):.1f}")
        if op.own_snr_db is not None:
            radius = min(max(step / 3, 1.2), 3.0)
            yield tag("circle.own", cx=x, cy=height(op.own_snr_db), r=radius)
    yield tag("polyline.accumulated", points=" ".join(points))


def edges(ops: Sequence[OpEntry], blocks: Sequence[range]) -> Iterator[Element]:
    """The graph, to stand beside each block of rows. A result keeps a track until its last use."""
    tracks = _tracks(ops)
    count = max(tracks, default=0) + 1
    gap = min(_TRACK, _TRACKS_WIDTH / count)
    width = round(16 + (count - 1) * gap)
    places = [(8 + track * gap, (index + 0.5) * _ROW) for index, track in enumerate(tracks)]
    lines = {}
    for index, (x, y) in enumerate(places):
        for source in ops[index].reads:
            x0, y0 = places[source]
            down = f"M{x0:.1f} {y0:.0f}V{y - _ROW / 2:.0f}"
            lines[source, index] = f"{down}Q{x0:.1f} {y:.0f} {x:.1f} {y:.0f}"
    for rows in blocks:
        crossing = (d for (top, end), d in lines.items() if top < rows.stop and end >= rows.start)
        yield tag(
            "svg.edges",
            tag("path", d="".join(crossing)),
            (tag(f"circle.{ops[i].device}", cx=places[i][0], cy=places[i][1], r=4) for i in rows),
            width=width,
            height=len(rows) * _ROW,
            viewBox=f"0 {rows.start * _ROW} {width} {len(rows) * _ROW}",
            aria_hidden="true",
        )


def _tracks(ops: Sequence[OpEntry]) -> list[int]:
    last_use = {source: index for index, op in enumerate(ops) for source in op.reads}
    tracks: list[int] = []
    free = list(range(len(ops)))
    for index, op in enumerate(ops):
        for source in op.reads:
            if last_use[source] == index:
                heapq.heappush(free, tracks[source])
        tracks.append(heapq.heappop(free) if index in last_use else free[0])
    return tracks
