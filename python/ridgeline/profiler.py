"""Host, GPU and backward time per source line. It needs no framework."""

from ridgeline._profiler.profile import LineProfile
from ridgeline._profiler.records import LineStats
from ridgeline._profiler.report import Report

__all__ = ["LineProfile", "LineStats", "Report"]
