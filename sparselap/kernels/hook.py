"""This is the one way into the package: `kernels=True` makes it the interpreter's `hook`."""

from dataclasses import replace
from functools import partial

import jax

from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Result
from sparselap.interpreter.walk import Interpreter, Walk
from sparselap.kernels.fusion.rewrite import run_fused
from sparselap.kernels.regions import primitive
from sparselap.kernels.regions.kernel import Kernel
from sparselap.kernels.templates import attention, determinant
from sparselap.kernels.templates.common import Report


def walk_with_kernels(
    walk: Walk, interpreter: Interpreter, report: Report = lambda *_: None
) -> list[Result]:
    """Return the results of `walk(interpreter)`, computed by a program that has kernels in it.

    `report` is told which kernel each node is in, or why it is in none.
    """
    usual = interpreter.rules.matchers
    templates = partial(attention.match, report, usual), partial(determinant.match, report)
    rules = replace(interpreter.rules, matchers=(*templates, *usual))
    interpreter = replace(interpreter, rules=rules)
    jaxpr, shapes = jax.make_jaxpr(lambda: walk(interpreter), return_shape=True)()
    results = run_fused(interpreter.directions.slots, report, jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def has_kernel(node: Node) -> bool:
    """Return whether a node of a fused program is a region for which a kernel has been written."""
    return node.name == primitive.NAME and isinstance(node.params["kernel"], Kernel)
