"""This file finds the line of the user's source that a node comes from, and counts its FLOPs."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from jax.extend import core, source_info_util

from sparselap import compat
from sparselap.custom_hessian.marker import marker_p
from sparselap.interpreter.flattening import AnyJaxpr, flatten
from sparselap.interpreter.graph import Node, is_inexact
from sparselap.interpreter.location import folders, user_line
from sparselap.interpreter.primitives import Trait

_FRAME = re.compile(r"(.*?):(\d+)(?::\d+)? \(([^()]*)\)")
_PACKAGE = Path(__file__).parents[1]
# Beyond a frame in one of these lies the code that called us, and not the traced function.
_ENTRANCES = (str(_PACKAGE / "frontend" / "call.py"), str(_PACKAGE / "interpreter") + os.sep)
# Rough multiples of rows · columns · min(rows, columns).
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4 / 3, "eigh": 9, "svd": 20, "eig": 25}


class Place(NamedTuple):
    """A place is a line of source code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Origin(NamedTuple):
    """An origin says which line of the user's made a node, and how that line was reached."""

    place: Place
    operation: str  # What the line called: the name of a function or of a primitive.
    callers: tuple[Place, ...]  # The user's lines that led to `place`, the nearest first.


def origin(node: Node) -> Origin:
    """Return the innermost line of the user's own code in the traceback of `node`."""
    libraries = folders()  # The user's line that calls a layer says more than the layer's own.
    frames = [(eqn, place) for eqn in (node.eqn, *node.callers) for place in _frames(eqn)]
    own = [(eqn, place) for eqn, place in frames if not place.file.startswith(libraries)]
    if not own:  # The function is a library's own.
        file, _, line = user_line().rpartition(":")
        own = frames[:1] or [(node.eqn, Place(file, int(line) if file else 0, ""))]
    eqn, place = own[0]
    callers = (other for _, other in own if other[:2] != place[:2])
    return Origin(place, _called(eqn).strip("_"), tuple(dict.fromkeys(callers)))


def name_stack(node: Node) -> str:
    """Return the named scopes around a node, joined by slashes, with the outermost first."""
    return "/".join(str(eqn.source_info.name_stack) for eqn in (*node.callers[::-1], node.eqn))


def _called(eqn: core.JaxprEqn) -> str:
    """Return the name of the function or primitive that the user called to make `eqn`."""
    if compat.name(eqn) == "jit":
        return eqn.params["name"]
    body = compat.params(eqn).get("call_jaxpr")  # Of a function with a derivative rule of its own.
    for nested in body.eqns if body else [eqn]:
        if nested.primitive is marker_p:
            return nested.params["mark"].name
    return compat.opened(body)[0].debug_info.func_name if body else eqn.primitive.name


def _frames(eqn: core.JaxprEqn) -> Iterator[Place]:
    """Yield the frames outside JAX that made an equation, innermost first."""
    lines = source_info_util.summarize(eqn.source_info, num_frames=sys.maxsize).splitlines()
    found = filter(None, map(_FRAME.fullmatch, reversed(lines)))
    places = (Place(match[1], int(match[2]), match[3]) for match in found)
    return takewhile(lambda place: not place.file.startswith(_ENTRANCES), places)


def costs(
    jaxpr: AnyJaxpr,
    skip: Callable[[Node], bool] = lambda _: False,
    scopes: str = "",
    times: int = 1,
) -> Iterator[tuple[str, int]]:
    """Yield the name stack and the FLOPs of each equation that the outputs of `jaxpr` need.

    A scan's body counts once for each step. A `while`'s body and each branch count once. The nodes
    to `skip` are left out. For a nested jaxpr, `scopes` is the name stack around it and `times` how
    often it runs.
    """
    for node in flatten(jaxpr).nodes:
        if skip(node):
            continue
        here, bodies = f"{scopes}/{name_stack(node)}", compat.jaxprs(node.params)
        if node.name == "custom_linear_solve":
            bodies = [node.params["jaxprs"].solve]
        elif node.name.startswith(("scatter", "reduce", "select_and")):
            bodies = []  # These hold a function of two scalars.
        for body in bodies:
            yield from costs(body, skip, here, times * node.params.get("length", 1))
        yield here, 0 if bodies else times * _flops(node)


def _flops(node: Node) -> int:
    """Estimate the floating-point operations of one node that holds no jaxpr."""
    values = [value for value in (*node.inputs, *node.outputs) if is_inexact(value.aval)]
    copies = node.has(Trait.EXACT) and not node.has(Trait.SELECTION)
    if copies or node.name == "convert_element_type" or not values:
        return 0
    first, size = node.inputs[0].shape if node.inputs else (), math.prod(values[-1].shape)
    if node.name == "dot_general":
        return 2 * size * math.prod(first[axis] for axis in node.params["dimension_numbers"][0][0])
    if node.name == "conv_general_dilated":
        kernel, (_, *window) = node.inputs[1].shape, node.params["dimension_numbers"].rhs_spec
        return 2 * size * math.prod(kernel[axis] for axis in window)
    if node.name == "triangular_solve":
        return size * first[-1]
    if node.name in _FACTORISATIONS:
        return round(_FACTORISATIONS[node.name] * math.prod(first) * min(first[-2:]))
    if node.name == "fft":
        return round(5 * size * math.log2(max(math.prod(node.params["fft_lengths"]), 1)))
    return max(math.prod(value.shape) for value in values)
