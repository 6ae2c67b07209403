"""These functions decide whether two computations of a `Triple` differ by more than rounding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from sparselap import compat
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Value, is_inexact
from sparselap.interpreter.pushforwards import replaced
from sparselap.triple import Triple, is_triple

QUANTITIES = ("value", "Jacobian", "Laplacian")
EPSILON = {"tensorfloat32": 2.0**-10, "bfloat16": 2.0**-7}
# The margin makes a false alarm unlikely even among millions of elements.
_NUDGES, _MARGIN = 3, 10

# An array for each output and quantity, under a key such as ("output['u']", "Jacobian").
Results = dict[tuple[str, str], np.ndarray]
Method = Callable[[Sequence[Array]], Results]


class Difference(NamedTuple):
    """A `Difference` is the element of one quantity that lies furthest beyond its tolerance."""

    output: str
    quantity: str
    position: tuple[int, ...]
    got: complex
    wanted: complex
    scale: float
    tolerance: float

    @property
    def error(self) -> float:
        """Return the absolute difference between the computed number and the reference."""
        return abs(self.got - self.wanted)

    @property
    def relative(self) -> float:
        """Return the error divided by `scale`, or infinity if that is zero."""
        return self.error / self.scale if self.scale else float("inf")


def results(outputs: PyTree) -> Results:
    """Copy a pytree of `Triple`s to the host, in double precision, as `Results`.

    A plain array counts as a value with zero derivatives.
    """
    found = {}
    for path, leaf in jax.tree.leaves_with_path(outputs, is_triple):
        if is_triple(leaf) or not jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            parts = jax.tree.leaves(leaf) if isinstance(leaf, Triple) else (leaf, 0.0, 0.0)
            for quantity, part in zip(QUANTITIES, parts, strict=True):
                wide = complex if jnp.iscomplexobj(part) else float
                found[f"output{jax.tree_util.keystr(path)}", quantity] = np.asarray(part, wide)
    return found


def epsilon(subject: Subject, jaxpr: ClosedJaxpr) -> float:
    """Return the machine epsilon of the narrowest format that any derivative is rounded to.

    Both the function's `jaxpr` and the option `jacobian_precision` count.
    """
    inputs = [Value(aval, tracked=i < len(subject.inputs)) for i, aval in enumerate(jaxpr.in_avals)]
    tracked = (n.eqn for n in flatten(jaxpr, inputs).nodes if any(v.tracked for v in n.outputs))
    equations = [eqn for outer in tracked for eqn in compat.equations(outer)]
    avals: list[Any] = [value.aval for value in inputs if value.tracked]
    avals += [var.aval for eqn in equations for var in eqn.outvars]
    sizes = [float(jnp.finfo(dtype).eps) for dtype in {a.dtype for a in avals if is_inexact(a)}]
    narrowing = (eqn for eqn in equations if eqn.primitive is jax.lax.reduce_precision_p)
    sizes += [2.0 ** -eqn.params["mantissa_bits"] for eqn in narrowing]
    return max(EPSILON.get(subject.options["jacobian_precision"], 2.0**-52), *sizes, 0)


def differences(
    got: Results, wanted: Results, rtol: float, atol: float | Results = 0
) -> Iterator[Difference]:
    """Yield the worst element of each quantity in which `got` is off by more than is tolerated.

    `rtol` is relative to an element's own size, or in a Jacobian to the largest derivative of the
    same element. Elements at which `wanted` is not finite are left out.
    """
    for key, array in wanted.items():
        size = _finite_abs(array)
        size = size.max(0, initial=0) if key[1] == "Jacobian" and size.ndim else size
        allowed = rtol * size + (atol[key] if isinstance(atol, dict) else atol)
        ours, theirs, tolerance, scale = np.broadcast_arrays(got[key], array, allowed, size)
        with np.errstate(all="ignore"):
            error = np.nan_to_num(abs(ours - theirs), nan=np.inf, posinf=np.inf)
            excess = np.where(np.isfinite(theirs) & (error > tolerance), error / tolerance, 0)
        if excess.any():
            at = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            yield Difference(*key, at, *(x[at].item() for x in (ours, theirs, scale, tolerance)))


def rounding(inputs: Sequence[Array], eps: float, *methods: Method) -> Results:
    """Return an absolute tolerance for each result of `methods`: how far rounding moves it.

    Near a singular determinant, any two methods differ by percents in float32. So each is run at
    x ± h, for x = `inputs` and a tiny random h. That rounds everything anew, while the true
    f(x + h) + f(x - h) - 2 f(x) is negligible. What that sum shows is therefore rounding alone.
    """
    random = np.random.default_rng(0)
    moves: Results = {}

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
                    move = _finite_abs(up[key] + down[key] - 2 * array)
                moves[key] = np.maximum(moves.get(key, 0), move)
    # By chance, an element may not have moved at all.
    typical = {key: np.median(move[move > 0]) if move.any() else 0 for key, move in moves.items()}
    return {key: _MARGIN * np.maximum(move, typical[key]) for key, move in moves.items()}


def _finite_abs(array: np.ndarray) -> np.ndarray:
    """Return the absolute values, with zero for what is not finite."""
    return np.where(np.isfinite(array), abs(array), 0)
