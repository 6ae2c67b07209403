"""Where in the user's code we are, for error messages."""

import inspect
import traceback

_LIBRARIES = ("sparselap", "jax", "netket", "contextlib", "importlib", "_frozen_importlib")


def user_line() -> str:
    """The innermost `file:line` on the stack that is not in a library between the user and us."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "unknown location"
