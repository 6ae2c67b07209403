"""This is the one way into the package: `kernels=True` makes it the interpreter's `hook`."""

from dataclasses import replace
from functools import partial

import jax

from sparselap.interpreter.execution.windows import Walk
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Result
from sparselap.interpreter.walk import Interpreter
from sparselap.kernels.fusion.rewrite import rewritten
from sparselap.kernels.regions import primitive
from sparselap.kernels.regions.kernel_call import Fused
from sparselap.kernels.templates import attention, determinant
from sparselap.kernels.templates.template import Report


def walk_with_kernels(
    walk: Walk, interpreter: Interpreter, report: Report = lambda *_: None
) -> list[Result]:
    """Return the results of `walk(interpreter)`, computed by a program that has kernels in it."""
    templates = partial(attention.match, report), partial(determinant.match, report)
    rules = replace(interpreter.rules, patterns=(*templates, *interpreter.rules.patterns))
    interpreter = replace(interpreter, rules=rules)
    jaxpr, shapes = jax.make_jaxpr(lambda: walk(interpreter), return_shape=True)()
    results = rewritten(interpreter.directions.slots, report, jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def has_kernel(node: Node) -> bool:
    """Return whether a node of that program is a region for which a kernel has been written."""
    return node.name == primitive.NAME and isinstance(node.params["plan"], Fused)
