"""How much a run covers. `THOROUGH=1`, or naming a file, runs every test at every setting."""

import os
import zlib

THOROUGH = bool(os.environ.get("THOROUGH"))  # `conftest.py` also sets it if files are named.


def sparsest(thresholds):
    """All `thresholds` in a thorough run. Otherwise the one that keeps the most sparsity, and
    "auto" if that is among them."""
    if THOROUGH:
        return list(thresholds)
    return [next((t for t in ("auto", 1.0) if t in thresholds), None) or max(thresholds)]


def in_turn(settings):
    """Further settings, for a test that has run a sparse threshold. All of them in a thorough run,
    and otherwise one, which differs from test to test."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return list(settings) if THOROUGH else [settings[zlib.crc32(test.encode()) % len(settings)]]
