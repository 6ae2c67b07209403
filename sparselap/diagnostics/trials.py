"""`benchmarks/thresholds.py` still imports these names."""

from sparselap.diagnostics.timing import TimedProgram as Trial
from sparselap.diagnostics.timing import interleave

__all__ = ["Trial", "interleave"]
