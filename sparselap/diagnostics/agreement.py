"""Whether two ways of computing the same derivatives differ by more than rounding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.diagnostics.subject import Subject
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Value, flatten, is_inexact
from sparselap.interpreter.pushforwards import replaced
from sparselap.triple import Triple, is_triple

QUANTITIES = ("value", "Jacobian", "Laplacian")
EPSILON = {"tensorfloat32": 2.0**-10, "bfloat16": 2.0**-7}
# The margin makes a false alarm unlikely even among millions of elements.
_NUDGES, _MARGIN = 3, 10

# By the output's name and the quantity.
Results = dict[tuple[str, str], Any]
Method = Callable[[Sequence[Array]], Results]


class Difference(NamedTuple):
    """The element of one quantity that is furthest beyond its tolerance."""

    output: str
    quantity: str
    position: tuple[int, ...]
    got: complex
    wanted: complex
    scale: float
    tolerance: float

    @property
    def error(self) -> float:
        return abs(self.got - self.wanted)

    @property
    def relative(self) -> float:
        return self.error / self.scale if self.scale else float("inf")


def results(outputs: Any) -> Results:
    """On the host, from a pytree with a `Triple` or a plain array for each output."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(outputs, is_triple):
        if is_triple(leaf) or not jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            parts = jax.tree.leaves(leaf) if isinstance(leaf, Triple) else (leaf, 0.0, 0.0)
            for quantity, part in zip(QUANTITIES, parts, strict=True):
                wide = complex if jnp.iscomplexobj(part) else float
                found[f"output{jax.tree_util.keystr(path)}", quantity] = np.asarray(part, wide)
    return found


def epsilon(subject: Subject, jaxpr: Any) -> float:
    """That of the narrowest format that the options, or the function's `jaxpr`, round a value
    with derivatives to."""
    inputs = [Value(aval, tracked=i < len(subject.inputs)) for i, aval in enumerate(jaxpr.in_avals)]
    tracked = (n.eqn for n in flatten(jaxpr, inputs).nodes if any(v.tracked for v in n.outputs))
    equations = [eqn for outer in tracked for eqn in compat.equations(outer)]
    avals: list[Any] = [value.aval for value in inputs if value.tracked]
    avals += [var.aval for eqn in equations for var in eqn.outvars]
    sizes = [float(jnp.finfo(dtype).eps) for dtype in {a.dtype for a in avals if is_inexact(a)}]
    rounding = (eqn for eqn in equations if eqn.primitive is jax.lax.reduce_precision_p)
    sizes += [2.0 ** -eqn.params["mantissa_bits"] for eqn in rounding]
    return max(EPSILON.get(subject.options["jacobian_precision"], 2.0**-52), *sizes, 0)


def tolerances(wanted: Results, rtol: float, atol: float = 0) -> Results:
    return {key: rtol * _scale(key[1], array) + atol for key, array in wanted.items()}


def differences(got: Results, wanted: Results, allowed: Results) -> Iterator[Difference]:
    """Elements at which `wanted` is not finite are left out."""
    for key, array in wanted.items():
        ours, theirs, tolerance, scale = np.broadcast_arrays(
            got[key], array, allowed[key], _scale(key[1], array)
        )
        with np.errstate(all="ignore"):
            error = np.nan_to_num(abs(ours - theirs), nan=np.inf, posinf=np.inf)
            excess = np.where(np.isfinite(theirs) & (error > tolerance), error / tolerance, 0)
        if excess.any():
            at = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            yield Difference(*key, at, *(x[at].item() for x in (ours, theirs, scale, tolerance)))


def with_rounding(
    allowed: Results, inputs: Sequence[Array], eps: float, *methods: Method
) -> Results:
    """`allowed`, widened by how far rounding moves each element at these inputs.

    Near a singular determinant, any two methods differ by percents in float32. A nudge of some
    hundred last places rounds everything anew, and its second difference is that rounding alone.
    """
    random, moves = np.random.default_rng(0), dict.fromkeys(allowed, np.zeros(()))

    def nudge(x: Array) -> Array:
        size = float(abs(x).max(initial=0)) or 1
        return jnp.asarray(eps**0.6 * size * random.uniform(-1, 1, x.shape), x.dtype)

    for method in methods:
        centre = method(inputs)
        for _ in range(_NUDGES):
            steps = {i: nudge(x) for i, x in enumerate(inputs) if is_inexact(jax.typeof(x))}
            up, down = (
                method(replaced(inputs, steps, [inputs[i] + sign * steps[i] for i in steps]))
                for sign in (1, -1)
            )
            for key, array in centre.items():
                with np.errstate(invalid="ignore"):
                    moves[key] = np.maximum(moves[key], _magnitude(up[key] + down[key] - 2 * array))
    # By chance, an element may not have moved at all.
    typical = {key: np.median(move[move > 0]) if move.any() else 0 for key, move in moves.items()}
    return {key: allowed[key] + _MARGIN * np.maximum(moves[key], typical[key]) for key in allowed}


def _magnitude(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), abs(array), 0)


def _scale(quantity: str, array: np.ndarray) -> np.ndarray:
    """An entry of a Jacobian is measured against the largest one of its element."""
    size = _magnitude(array)
    return size.max(0, initial=0) if quantity == "Jacobian" and size.ndim else size
