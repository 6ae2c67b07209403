"""Evaluating indices and masks at trace time, when a rule asks for them.

`x[np.triu_indices(n, 1)]` reaches `gather` through `add`, `select_n` and `concatenate`. Such
primitives run in NumPy, which compiles nothing; all others run in JAX.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, Value


def static_value(value: Value) -> np.ndarray | None:
    """The value, if it depends on neither the input nor a tracer."""
    if not value.static:
        return None
    pending = [value]
    while pending:
        top = pending[-1]
        sources = top.node.inputs if top.node else [top.alias] if top.alias else []
        if top.known is not None:
            pending.pop()
        elif missing := [source for source in sources if source.known is None]:
            pending += missing
        elif top.node:
            for output, result in zip(top.node.outputs, _evaluate(top.node), strict=True):
                output.known = _as_numpy(result, output)
        else:
            top.known = top.alias.known if top.alias else _as_numpy(top.constant, top)
    return value.known


def _as_numpy(array: Any, like: Value) -> Any:
    if jnp.issubdtype(like.dtype, jax.dtypes.extended):  # PRNG keys have no NumPy form.
        return array
    return np.asarray(array, like.dtype)


def _evaluate(node: Node) -> list[Any]:
    operands: list[Any] = [value.known for value in node.inputs]
    if all(isinstance(operand, np.ndarray) for operand in operands):
        if move := _MOVES.get(node.name):
            return [move(node.params, *operands)]
        # Floats are left to JAX, whose rounding and subnormals NumPy does not reproduce.
        ufunc = _INTEGER_UFUNCS.get(node.name)
        if ufunc and operands[0].dtype.kind in "biu" and node.params.get("out_dtype") is None:
            return [ufunc(*operands)]
    if not jax.sharding.get_abstract_mesh().manual_axes:
        with jax.core.eval_context():
            return node.bind(*operands)
    # Inside `shard_map`, nothing can run at once under `jax.set_mesh`. A new thread has no mesh.
    wide = jax.config.read("jax_enable_x64")

    def apart() -> list[Any]:
        with compat.x64(wide):
            return node.bind(*operands)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(apart).result()


def _broadcast(array: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
    return np.broadcast_to(np.moveaxis(padded, range(array.ndim), axes), shape)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which == k for k in range(len(cases))], cases, cases[-1])


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": lambda p, x: _broadcast(x, p["shape"], p["broadcast_dimensions"]),
    "iota": lambda p: _broadcast(
        np.arange(p["shape"][p["dimension"]]), p["shape"], (p["dimension"],)
    ),
    "reshape": lambda p, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(p["new_sizes"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "select_n": lambda _, *xs: _select(*xs),
    "pvary": lambda _, x: x,
}
_INTEGER_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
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
