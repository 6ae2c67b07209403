"""`jacobian_sparsity` finds the inputs that each output element depends on.

It traces the forward pass with no threshold, so that nothing turns dense to save time, and reads
the sparsity pattern of each output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from sparselap import sparsity
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.jet import Jet, Result, is_jet
from sparselap.interpreter.walk import Interpreter
from sparselap.sparsity import Directions


def jacobian_sparsity(
    f: Callable[..., PyTree],
    *args: PyTree,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
) -> PyTree[Bool[np.ndarray, " directions *shape"]]:
    """Return booleans for each output of `f`, true where its dense Jacobian can be non-zero.

    >>> print(jacobian_sparsity(lambda x: x[1:] * x[:-1], jnp.zeros(3)).astype(int))
    [[1 0]
     [1 1]
     [0 1]]

    The masks hold for all values of the arguments' arrays, which may be `jax.ShapeDtypeStruct`s.
    They are exact for operations with a sparse rule, except that they cannot see terms cancel, or
    zeros in a constant factor. Any other operation marks all that it might mix, a traced index all
    that it might read, and a loop what any number of steps could reach. An output without
    derivatives gets a mask that is false throughout.

    Args:
        f: The function. It is traced, and never run.
        *args: Its positional arguments.
        argnums: As for `forward_laplacian`.
        has_aux: `f` returns `(output, aux)`. The aux gets no mask.
    """
    found: dict[str, Any] = {}

    def adapt(interpreter: Interpreter) -> Interpreter:
        found["count"] = interpreter.directions.count
        directions = Directions(found["count"], threshold=None)
        return Interpreter(interpreter.rules, directions, second_order=False)

    def mask(output: Result) -> np.ndarray:
        if isinstance(output, Jet):
            return sparsity.dependencies(output.jacobian)
        return np.zeros((found["count"], *jnp.shape(output)), bool)

    subject = Subject("jacobian_sparsity", f, args, {"argnums": argnums, "has_aux": has_aux})
    subject.trace(adapt, lambda ys: found.update(masks=jax.tree.map(mask, ys, is_leaf=is_jet)))
    return found["masks"]
