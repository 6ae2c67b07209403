"""This file finds the user's line for a message, and tells our own bugs from the user's errors.

If `model.py:12` calls a Flax layer, which calls `jnp.dot`, a message names `model.py:12`.
"""

import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import jax
from jax.extend import core, source_info_util

_PLUMBING = ("sparselap", "jax", "jaxlib", "numpy")
# These count as libraries even in a checkout. Any other does if it is installed.
_LIBRARIES = tuple(
    "diffrax einops equinox flax haiku jaxtyping kfac_jax lineax netket optax optimistix".split()
)
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_LOCATED = re.compile(r"[^\n]*?:\d+(:\d+)?( \([^\n]*?\))?: ")
# What the machine or the user's settings cause, wherever it is raised.
_NO_BUGS = (FloatingPointError, MemoryError, Warning, jax.errors.JaxRuntimeError)


def user_line() -> str:
    """Return the innermost `file:line` on the current stack that belongs to no library."""
    frames = traceback.walk_stack(inspect.currentframe())
    return _innermost([f"{_file(frame)}:{line}" for frame, line in frames])


def line_of(eqns: Iterable[core.JaxprEqn]) -> str:
    """Return the user's `file:line` that made `eqns`, each of which encloses the one before."""
    stacks = (source_info_util.summarize(eqn.source_info, num_frames=sys.maxsize) for eqn in eqns)
    lines = [line for stack in stacks for line in reversed(stack.splitlines())]
    return _innermost([*lines, user_line()])


def folders(packages: Iterable[str] = (*_PLUMBING, *_LIBRARIES)) -> tuple[str, ...]:
    """Return the folders of those of `packages` that have been imported."""
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
    return tuple(folder + os.sep for path in paths for folder in path)


def _file(frame: FrameType) -> str:
    """Return a frame's file. A dataclass's generated methods count as their module's."""
    name = frame.f_code.co_filename
    own = frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING
    return frame.f_globals.get("__file__", name) if own else name


def _is_installed(line: str) -> bool:
    """Return whether a `file:line` lies in an installed package."""
    return not _INSTALLED.isdisjoint(Path(line).parts)


def _is_plumbing(line: str) -> bool:
    """Return whether a `file:line` lies in sparselap, JAX, NumPy or the standard library."""
    standard = line.startswith(_STANDARD) and not _is_installed(line)
    return standard or line.startswith(folders(_PLUMBING))


def _innermost(lines: list[str]) -> str:
    """Return the first of `lines` that is likeliest to be the user's.

    The user's program may be installed too. It is then the first package that we do not know.
    """
    libraries = folders()

    def distance(line: str) -> tuple[bool, ...]:
        return _is_plumbing(line), line.startswith(libraries), _is_installed(line)

    return min(lines, key=distance)


@contextmanager
def our_fault(where: Callable[[], str], doing: str) -> Iterator[None]:
    """Report an error as our bug if it names no line and passes through no code of the user's.

    The message says that we failed at the line `where()`, while `doing` something.
    """
    try:
        yield
    except Exception as error:
        files = (_file(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
        explained = isinstance(error, _NO_BUGS) or _LOCATED.match(str(error))
        if explained or hasattr(error, "from_user"):
            raise
        if isinstance(error, jax.errors.UnexpectedTracerError):
            raise TypeError(
                f"{where()}: a custom derivative rule closes over a value that was traced around "
                "its call, and the rule runs later. Pass that value to the function as an argument."
            ) from error
        if not all(map(_is_plumbing, files)):
            raise
        found = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".rstrip(":. ")
        raise RuntimeError(
            f"{where()}: sparselap failed {doing} ({found}). This is a bug in sparselap, not in "
            "your program. Please report it with this traceback. Until it is mended, try "
            "`sparsity_threshold=0`, or write that line in another way."
        ) from error


@contextmanager
def users_fault() -> Iterator[None]:
    """Mark any error as the user's, even if the function that they gave us is one of JAX's own."""
    try:
        yield
    except Exception as error:
        vars(error)["from_user"] = True
        raise
