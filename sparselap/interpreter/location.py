"""Where in the user's code we are, and whose fault an error is."""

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
    """The innermost `file:line` on the stack that is not in a library between the user and us."""
    frames = traceback.walk_stack(inspect.currentframe())
    return _innermost([f"{_file(frame)}:{line}" for frame, line in frames])


def line_of(eqns: Iterable[core.JaxprEqn]) -> str:
    """The same for the stacks that made `eqns`, each of which encloses the one before."""
    stacks = (source_info_util.summarize(eqn.source_info, num_frames=sys.maxsize) for eqn in eqns)
    lines = [line for stack in stacks for line in reversed(stack.splitlines())]
    return _innermost([*lines, user_line()])


def folders(packages: Iterable[str] = (*_PLUMBING, *_LIBRARIES)) -> tuple[str, ...]:
    """Where those of `packages` that are loaded have their files."""
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
    return tuple(folder + os.sep for path in paths for folder in path)


def _file(frame: FrameType) -> str:
    """A dataclass's generated methods have no file, and count as their module's."""
    name = frame.f_code.co_filename
    own = frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING
    return frame.f_globals.get("__file__", name) if own else name


def _is_installed(line: str) -> bool:
    return not _INSTALLED.isdisjoint(Path(line).parts)


def _is_plumbing(line: str) -> bool:
    standard = line.startswith(_STANDARD) and not _is_installed(line)
    return standard or line.startswith(folders(_PLUMBING))


def _innermost(lines: list[str]) -> str:
    """The user's program may be installed too, and then is the innermost that we do not know."""
    libraries = folders()

    def distance(line: str) -> tuple[bool, ...]:
        return _is_plumbing(line), line.startswith(libraries), _is_installed(line)

    return min(lines, key=distance)


@contextmanager
def our_fault(where: Callable[[], str], doing: str) -> Iterator[None]:
    """Inside, an error that names no line and passes through no code of the user's is our bug."""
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
    """Inside, the user's function runs, which may be one of JAX's own."""
    try:
        yield
    except Exception as error:
        vars(error)["from_user"] = True
        raise
