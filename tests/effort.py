"""How much a run covers. `THOROUGH=1` runs every test at every setting."""

import os
import zlib

THOROUGH = bool(os.environ.get("THOROUGH"))


def in_turn(settings):
    """All `settings` in a thorough run. Otherwise one, which differs from test to test."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return list(settings) if THOROUGH else [settings[zlib.crc32(test.encode()) % len(settings)]]
