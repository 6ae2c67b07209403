"""This file evaluates indices and masks at trace time, when a rule asks for them.

A value is *static* if it depends on neither the input nor a tracer. In `x[np.triu_indices(n, 1)]`,
the indices reach `gather` through `add`, `select_n` and `concatenate`, and the gather's rule needs
them as a NumPy array to keep the sparsity. Such common primitives run in NumPy, which compiles
nothing. All others run in JAX.

Floats may round otherwise in the compiled program, where XLA fuses and rewrites them, so that
`arange(10) / 10 <= 0.9` can come out either way. A value that follows from a rounding is therefore
given to no rule, unless `freeze_rounded` has first made the program use the trace-time result.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.export import is_symbolic_dim

from sparselap import compat
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, is_inexact
from sparselap.interpreter.primitives import Trait


def static_value(value: Value) -> np.ndarray | None:
    """Return the value's array, or None if it depends on the input, a tracer or a rounding."""
    known = approximate_value(value)
    return None if value.rounded else known


def approximate_value(value: Value) -> np.ndarray | None:
    """Return the array of a static value, even if the compiled program may round it otherwise."""
    if not value.static:
        return None
    _compute(value)
    return value.known


def cheap_value(value: Value) -> np.ndarray | None:
    """Return `static_value(value)` if that takes only moves and simple arithmetic, or else None."""

    def is_cheap(node: Node) -> bool:
        in_numpy = node.name in _NUMPY_MOVES or node.name in _UFUNCS
        return in_numpy or (node.has(Trait.EXACT) and not node.has(Trait.MESH_CAST))

    return static_value(value) if value.static and all(map(is_cheap, ancestors([value]))) else None


def freeze_rounded(graph: Graph) -> Graph:
    """Turn the graph's rounded static values into constants, if a mask or an index depends on one.

    The compiled program then agrees with what the rules saw. All such values are replaced, since
    `t // h` and `t % h` have to agree with each other too. This edits `graph`, and returns it.
    """
    tracked = (node for node in graph.nodes if any(value.tracked for value in node.outputs))
    asked = [v for node in tracked for v in node.inputs if v.static and not is_inexact(v.aval)]
    rounding = set(filter(_may_round, graph.nodes))
    suspects = rounding | downstream(graph.nodes, (v for node in rounding for v in node.outputs))
    if all(static_value(value) is not None for value in asked if value.node in suspects):
        return graph
    constants: dict[Value, Value] = {}
    for node in graph.nodes:
        if node in suspects and all(v.static and _fits_numpy(v.aval) for v in node.outputs):
            arrays = {value: approximate_value(value) for value in node.outputs}
            if not node.has(Trait.EXACT) and any(value.rounded for value in node.outputs):
                constants |= {v: Value(v.aval, constant=x, static=True) for v, x in arrays.items()}
    graph.substitute(constants)
    for node in graph.nodes:
        for value in node.outputs:
            value.rounded &= node in rounding or any(v.rounded for v in node.inputs)
    return graph


def _fits_numpy(aval: ShapedArray) -> bool:
    """Return whether a NumPy array can stand for a value of this type."""
    extended = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return not (extended or compat.varying(aval) or any(aval.sharding.spec))


def has_plain_types(values: Iterable[Value]) -> bool:
    """Return whether no value has a symbolic shape or is sharded over an Explicit mesh axis."""
    return not any(any(map(is_symbolic_dim, v.shape)) or any(v.aval.sharding.spec) for v in values)


def _may_round(node: Node) -> bool:
    """Return whether `node` is static and does arithmetic on floats."""
    if not all(value.static for value in node.outputs) or node.has(Trait.EXACT):
        return False
    return any(is_inexact(var.aval) for eqn in compat.equations(node.eqn) for var in eqn.outvars)


def _is_exact(node: Node) -> bool:
    """Return whether `node` computed with whole numbers that its types hold, as in `1 - eye(n)`."""

    def integral(value: Value) -> bool:
        x, floats = np.asarray(value.known), jnp.finfo(node.outputs[0].dtype)
        return x.dtype == bool or bool(((x == x.round()) & (abs(x) <= 2.0**floats.nmant)).all())

    return node.name in _UFUNCS and all(map(integral, (*node.inputs, *node.outputs)))


def _compute(value: Value) -> None:
    """Fill in `known` and `rounded` for a static value and for all that it is computed from."""
    if value.known is None and value.outer:
        value.known, value.rounded = approximate_value(value.outer), value.outer.rounded
    elif value.known is None and not value.node:
        value.known = _as_numpy(value.constant, value)
    for node in ancestors([value], through=lambda node: node.outputs[0].known is None):
        results = evaluate(node, [x for x in map(approximate_value, node.inputs) if x is not None])
        for output, result in zip(node.outputs, results, strict=True):
            output.known = _as_numpy(result, output)
        rounded = any(x.rounded for x in node.inputs) or (_may_round(node) and not _is_exact(node))
        for output in node.outputs:
            output.rounded = rounded


def _as_numpy(array: Any, like: Value) -> np.ndarray:
    """Return `array` in NumPy, with the dtype of `like`."""
    if jnp.issubdtype(like.dtype, jax.dtypes.extended):  # PRNG keys have no NumPy form.
        return array
    return np.asarray(array, like.dtype)


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> Sequence[Array | np.ndarray]:
    """Compute the node's outputs now, even while tracing.

    If the node only moves elements, booleans may stand for its floating operands.
    """
    if all(isinstance(operand, np.ndarray) for operand in operands):
        if move := _NUMPY_MOVES.get(node.name):
            return [move(node.params, *operands)]
        # NumPy does not reproduce how JAX converts floats, or compares subnormal ones.
        kinds = "biuf" if node.name in ("add", "sub") else "biu"
        ufunc = _UFUNCS.get(node.name)
        if ufunc and operands[0].dtype.kind in kinds and node.params.get("out_dtype") is None:
            with np.errstate(all="ignore"):
                return [ufunc(*operands)]
    operands = list(map(_as_numpy, operands, node.inputs))

    def run() -> list[Array]:
        # A constant may be NaN on purpose, as one inside `jnp.median` is.
        with jax.debug_nans(False), jax.debug_infs(False):
            return node.bind(*operands)

    if not jax.sharding.get_abstract_mesh().manual_axes:
        with jax.core.eval_context():
            return run()
    # Inside `shard_map`, nothing can run at once under `jax.set_mesh`. A new thread has no mesh.
    wide = jax.config.read("jax_enable_x64")

    def in_thread() -> list[Array]:
        with compat.x64(wide):
            return run()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_thread).result()


def _broadcast(array: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Do what `lax.broadcast_in_dim` does, in NumPy."""
    padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
    return np.broadcast_to(np.moveaxis(padded, range(array.ndim), axes), shape)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """Do what `lax.select_n` does, in NumPy."""
    return np.select([which == k for k in range(len(cases))], cases, cases[-1])


# Each takes the parameters and then the operands.
_NUMPY_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": lambda p, x: _broadcast(x, p["shape"], p["broadcast_dimensions"]),
    "iota": lambda p: _broadcast(
        np.arange(p["shape"][p["dimension"]]), p["shape"], (p["dimension"],)
    ),
    "reshape": lambda p, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(p["new_sizes"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "slice": lambda p, x: x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ],
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "select_n": lambda _, *xs: _select(*xs),
    "pvary": lambda _, x: x,
}
_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "convert_element_type": np.asarray,
    "copy": np.asarray,
}
