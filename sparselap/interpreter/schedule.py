"""Whether a walk runs in windows, and in how large ones."""

from typing import Any

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Interpreter
from sparselap.interpreter.windows import Walk, in_windows


def run(
    interpreter: Interpreter, graph: Graph, walk: Walk, chunk_size: int | None
) -> list[Jet | Any]:
    if chunk_size is None or chunk_size >= interpreter.directions.count:
        return walk(interpreter)
    _refuse_repeated_callbacks(graph)
    return in_windows(interpreter, walk, chunk_size)


def _refuse_repeated_callbacks(graph: Graph) -> None:
    for node in graph.nodes:
        _, *nested = compat.equations(node.eqn)
        if any(v.tracked for v in node.outputs) and any(
            e.primitive.name == "io_callback" for e in nested
        ):
            raise NotImplementedError(
                f"{node.location}: `{node.name}` holds an `io_callback`, which each window of "
                "directions would call again. Move the callback out of it, or drop `chunk_size`."
            )
