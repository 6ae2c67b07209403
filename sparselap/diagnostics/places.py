"""The line of the user's source that a node comes from."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from jax.extend import core, source_info_util

from sparselap.custom_hessian.marker import marker_p
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node
from sparselap.interpreter.location import folders, user_line
from sparselap.tracing import SCOPE

_FRAME = re.compile(r"(.*?):(\d+)(?::\d+)? \(([^()]*)\)")
_PACKAGE = Path(__file__).parents[1]
# Beyond a frame in one of these lies the code that called us, and not the traced function.
_ENTRANCES = (str(_PACKAGE / "tracing.py"), str(_PACKAGE / "interpreter") + os.sep)


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Origin(NamedTuple):
    place: Place
    operation: str  # What the line called: the name of a function or of a primitive.
    callers: tuple[Place, ...]  # The user's lines that led to `place`, the nearest first.

    @property
    def caller(self) -> Place | None:
        return next(iter(self.callers), None)


def origin(node: Node) -> Origin:
    libraries = folders()  # The user's line that calls a layer says more than the layer's own.
    frames = [(eqn, place) for eqn in (node.eqn, *node.callers) for place in _frames(eqn)]
    own = [(eqn, place) for eqn, place in frames if not place.file.startswith(libraries)]
    if not own:  # The function is a library's own.
        file, _, line = user_line().rpartition(":")
        own = frames[:1] or [(node.eqn, Place(file, int(line) if file else 0, ""))]
    eqn, place = own[0]
    callers = (other for _, other in own if other[:2] != place[:2])
    return Origin(place, _called(eqn).strip("_"), tuple(dict.fromkeys(callers)))


def is_transformed(node: Node) -> bool:
    """Whether one of our transforms made it."""
    return any(SCOPE in str(eqn.source_info.name_stack) for eqn in (node.eqn, *node.callers))


def _called(eqn: core.JaxprEqn) -> str:
    if compat.name(eqn) == "jit":
        return eqn.params["name"]
    body = compat.params(eqn).get("call_jaxpr")  # Of a function with a derivative rule of its own.
    for inner in body.eqns if body else [eqn]:
        if inner.primitive is marker_p:
            return inner.params["mark"].name
    return compat.opened(body)[0].debug_info.func_name if body else eqn.primitive.name


def _frames(eqn: core.JaxprEqn) -> Iterator[Place]:
    """The frames outside JAX that made an equation, innermost first."""
    lines = source_info_util.summarize(eqn.source_info, num_frames=sys.maxsize).splitlines()
    found = filter(None, map(_FRAME.fullmatch, reversed(lines)))
    places = (Place(match[1], int(match[2]), match[3]) for match in found)
    return takewhile(lambda place: not place.file.startswith(_ENTRANCES), places)
