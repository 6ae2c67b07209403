"""This file applies a rule that a user gave with `custom_laplacian`.

The rule is written for one example and for plain arrays. So the operands' Jacobians are aligned to
common slots, the rule is mapped over each `vmap` that the marker has recorded, and its results
become sparse Jacobians again. If each of 10 examples depends on 3 inputs of its own, the rule sees
3 directions and not 30.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.custom_hessian.marker import Batched, Mark, Parts, marker_p
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.pushforwards import replaced
from sparselap.interpreter.rules.derivatives import body
from sparselap.interpreter.walk import Match, Site, plain

# A value, a Jacobian and a Laplacian for each output, in three lists. An integer has only a value.
Columns = tuple[list[Any], ...]


def match(node: Node) -> Match | None:
    """Match a call of a `custom_laplacian` function, or the marker inside one."""
    if node.eqn.primitive is marker_p:
        mark = node.params["mark"]
        return Match(_apply_rule, node.inputs[: mark.closed + mark.arity])
    if node.name == "custom_jvp_call" and any(
        n.eqn.primitive is marker_p for n in body(node).nodes
    ):
        return Match(_enter, node.inputs)
    return None


def _enter(site: Site, *operands: Jet) -> Sequence[Result]:
    """Walk the call's body up to its marker. The rule stands in for the body, effects included."""
    quiet = replace(site, interpreter=replace(site.interpreter, effects=False))
    return quiet.call(site.params["call_jaxpr"], [plain(jet) for jet in operands], site.node.inputs)


def _apply_rule(site: Site, *operands: Jet) -> Sequence[Result]:
    """Apply the user's rule to the jets of the closed-over values and the arguments."""
    mark: Mark = site.params["mark"]
    levels: Batched = site.params["batched"]
    if any(jet.tracked for jet in operands[: mark.closed]):
        raise NotImplementedError(
            f"{mark.location}: `{mark.name}` has a custom_laplacian rule, but its body closes over "
            "a value that depends on the input, which the rule cannot see. Pass that value as an "
            "argument."
        )
    args = operands[mark.closed :]
    moving = [i for i, jet in enumerate(args) if jet.tracked]
    # The examples of a `vmap` can use the same slots, so the rule sees the width of one example.
    separate = [n for n, level in enumerate(levels) if all(level[i] for i in moving)]
    axes = [[sum(level[i] for level in levels[:n]) for n in separate] for i in moving]
    slots = sparsity.as_tangents([args[i].jacobian for i in moving], axes)
    # The rule adds one window's curvature, so it gets that window's fraction of the Laplacian.
    fractions = [args[i].full_laplacian() / slots.windows for i in moving]

    def parts(arrays: Sequence[Array], laplacians: Sequence[Array]) -> list[Parts]:
        triples = zip((args[i].value for i in moving), arrays, laplacians, strict=True)
        return replaced(((jet.value,) for jet in args), moving, triples)

    rule: Callable[..., Columns] = partial(_checked, site, len(slots.arrays[0]))
    for n, level in reversed(list(enumerate(levels))):
        in_axes = [((0, 1, 0) if i in moving else 0) if m else None for i, m in enumerate(level)]
        rule = jax.vmap(rule, in_axes, (0, 1, 0), axis_size=site.shape[n])
    values, jacobians, laplacians = rule(*parts(slots.arrays, fractions))
    if slots.metric:
        u, v = slots.polarised()
        plus = rule(*parts(u, fractions))
        minus = rule(*parts(v, list(map(jnp.zeros_like, fractions))))
        laplacians = jax.tree.map(jnp.subtract, plus[2], minus[2])
    if site.interpreter.directions.window:
        values = site.values  # The rule's may leave a loop together with one window's Jacobians.
    results: list[Result] = list(values)
    for k, (jacobian, laplacian) in enumerate(zip(jacobians, laplacians, strict=True)):
        if jacobian is not None:
            derivatives = slots.jacobian(jacobian, separate), slots.over_all_windows(laplacian)
            results[k] = Jet(values[k], *derivatives, loss="custom")
    return results


def _checked(site: Site, width: int, *args: Parts) -> Columns:
    """Run the user's rule on one example, and check its results against the function's outputs."""
    mark: Mark = site.params["mark"]
    where = f"{mark.location}: the custom_laplacian rule of `{mark.name}`"
    try:
        results, structure = mark.rule(*args)
    except jax.errors.UnexpectedTracerError as error:
        raise TypeError(
            f"{where} closes over a value that was traced around the call. Pass that value to "
            "the function as an argument."
        ) from error
    if structure != mark.structure:
        raise TypeError(
            f"{where} returned {structure}, but the function returns {mark.structure}. Return "
            "the same structure, with a `sparselap.Triple` for each floating output."
        )
    pairs, batch = zip(results, site.node.outputs, strict=True), len(site.params["batched"])
    fitted = [_fitted(where, result, output, width, batch) for result, output in pairs]
    return tuple(map(list, zip(*fitted, strict=True)))


def _fitted(where: str, result: Parts, output: Value, width: int, batch: int) -> list[Array | None]:
    """Return one result's value, Jacobian and Laplacian in the dtype of `output`, or raise.

    The Jacobian must have `width` directions. The first `batch` axes of `output` are `vmap`'s, and
    `where` opens any message.
    """
    shape = output.shape[batch:]
    if len(result) == 1 and output.tracked:
        raise TypeError(
            f"{where} returned a plain array for a floating output. Return a `sparselap.Triple`, "
            "with zeros if the output has no derivatives."
        )
    fitted: list[Array | None] = [None] * 3
    expected = {"value": shape, "Jacobian": (width, *shape), "Laplacian": shape}
    for i, (array, (name, wanted)) in enumerate(zip(result, expected.items(), strict=False)):
        if array is None or jnp.shape(array) != wanted:
            found = "None" if array is None else f"shape {jnp.shape(array)}"
            raise ValueError(
                f"{where} returned {found} for a {name} that must have shape {wanted}. The output "
                f"has shape {shape}, and this call has {width} directions, which come first."
            )
        if jnp.iscomplexobj(array) and not jnp.issubdtype(output.dtype, jnp.complexfloating):
            raise TypeError(
                f"{where} returned a complex {name} for a real output. Return a real one."
            )
        fitted[i] = jnp.asarray(array).astype(output.dtype)
    return fitted
