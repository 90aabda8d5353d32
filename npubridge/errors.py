"""The error that npubridge raises on purpose. Any other exception is a bug."""

from typing import Any


class ConversionError(Exception):
    """Something cannot be done; the message names the node, the cause and a way out.

    Where a file was made but fell short of `min_snr_db` or `min_metric`, `report` is its Report.
    """

    def __init__(self, *message: object, report: Any = None) -> None:
        super().__init__(*message)
        self.report = report
