"""What a conversion did: as data, as text and as a page."""

from npubridge.report.joining import joined
from npubridge.report.report import Report

__all__ = ["Report", "joined"]
