"""What a conversion returns."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from npubridge.errors import ConversionError
from npubridge.files import write_atomically
from npubridge.ir.tensor import Array, Quant
from npubridge.layout.boundary import Port
from npubridge.report import Report
from npubridge.report.data import Findings, PortEntry
from npubridge.samples.feeds import InputSpec, fit_feed
from npubridge.tflite.runtime import Session


class Result:
    """A converted model: the bytes of its file, and the report on it."""

    def __init__(self, tflite: bytes, report: Report) -> None:
        self.tflite = tflite
        self.report = report
        self._lock = threading.Lock()  # the interpreter holds one set of tensors

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file. A failure leaves neither half a file nor a harmed old one."""
        write_atomically(path, self.tflite)

    def run(self, feeds: Mapping[str, ArrayLike], signature: str | None = None) -> dict[str, Array]:
        """Run the file on the host, with real values in the source's axis order on both sides."""
        with self._lock:
            key = self._key(signature)
            session, report = self._session, self.report.signatures.get(key, self.report)
            session.select(key)
            if isinstance(feeds, Mapping):
                names, aliases = {port.name for port in report.inputs}, session.input_aliases
                feeds = {k if k in names else aliases.get(k, k): x for k, x in feeds.items()}
            fitted = fit_feed(feeds, [input_spec(_port(entry)) for entry in report.inputs])
            real = [_port(entry).to_file(fitted[entry.name]) for entry in report.inputs]
            values = run_real(session, report, real)
        return {
            entry.name: np.array(_port(entry).from_file(value), order="C")
            for entry, value in zip(report.outputs, values, strict=True)
        }

    def _key(self, signature: str | None) -> str:
        keys = list(self.report.signatures) or self._session.signatures
        if signature is None and not keys[1:]:
            return keys[0]
        if signature is None or signature not in keys:
            what = "several signatures" if signature is None else f"no signature {signature!r}"
            raise ConversionError(f"the file has {what}. Choose from {keys} with `signature`.")
        return signature

    @cached_property
    def _session(self) -> Session:
        return Session(self.tflite)

    def __reduce__(self) -> tuple[type["Result"], tuple[bytes, Report]]:
        return Result, (self.tflite, self.report)

    def __repr__(self) -> str:
        return repr(self.report)


def input_spec(port: Port) -> InputSpec:
    return InputSpec(port.name, port.source_shape, np.dtype(port.source_dtype))


def run_real(session: Session, report: Findings, inputs: Sequence[Array]) -> list[Array]:
    """Real values in and out, in the file's own layouts."""
    stored = [
        quant.encode(value) if (quant := _quant(entry)) else np.asarray(value, entry.dtype)
        for entry, value in zip(report.inputs, inputs, strict=True)
    ]
    return [
        quant.decode(value) if (quant := _quant(entry)) else value.astype(_port(entry).source_dtype)
        for entry, value in zip(report.outputs, session.run(stored), strict=True)
    ]


def _quant(entry: PortEntry) -> Quant | None:
    return None if entry.scale is None else Quant(entry.dtype, entry.scale, entry.zero_point or 0)


def _port(entry: PortEntry) -> Port:
    is_real = entry.scale is not None or "float" in entry.dtype
    source_dtype = "float32" if is_real else entry.source_dtype or entry.dtype
    nhwc = entry.layout == "nhwc"
    return Port(
        entry.name, entry.source_shape, source_dtype, entry.dtype, nhwc, entry.mean, entry.std
    )
