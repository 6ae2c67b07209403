"""A `Subject` is the function, arguments and options that a diagnostic is asked about."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from sparselap.frontend import arguments
from sparselap.frontend.call import Call
from sparselap.frontend.coefficients import seed_with_gradient
from sparselap.frontend.marked import is_marked
from sparselap.frontend.options import Options
from sparselap.frontend.seeds import Seed
from sparselap.interpreter.pushforwards import replaced
from sparselap.interpreter.walk import Interpreter
from sparselap.transforms import forward_laplacian
from sparselap.triple import flatten_to_triples, is_triple

ONE_WINDOW = 2**62  # A `chunk_size` that no input reaches.
_, *_PARAMETERS = inspect.signature(forward_laplacian).parameters.values()
_DEFAULTS = {parameter.name: parameter.default for parameter in _PARAMETERS}


class Subject:
    """A `Subject` holds `forward_laplacian(f, **options)(*args)` as a function of arrays.

    `inputs` are the differentiated arrays and `constants` the others. Both are traced, as under
    `jit`, and any other leaf is static. `tool` is the diagnostic's name, for errors.
    """

    def __init__(
        self, tool: str, f: Callable[..., PyTree], args: Sequence[PyTree], options: dict[str, Any]
    ) -> None:
        if unknown := options.keys() - _DEFAULTS.keys():
            raise arguments.error(
                TypeError,
                f"{tool} has no option `{min(unknown)}`. The options are {', '.join(_DEFAULTS)}. "
                "Give the function its own keywords with `functools.partial`.",
            )
        forward_laplacian(f, **options)  # Checks `f` and the options' values.
        self.tool, self.f, self.options = tool, f, _DEFAULTS | options
        chosen = arguments.positions(self.options["argnums"], len(args), tool, all_by_default=True)
        self._leaves, self._structure = jax.tree.flatten(args)
        moving = [i in chosen for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        if any(map(is_marked, nodes := jax.tree.leaves(args, is_marked))):
            moving = [is_marked(node) for node in nodes for _ in jax.tree.leaves(node)]
        self._inputs: list[int] = []
        self._constants: list[int] = []
        for i, leaf in enumerate(self._leaves):
            if _is_array(leaf) or (moving[i] and isinstance(leaf, float | np.floating)):
                (self._inputs if moving[i] else self._constants).append(i)
        self.inputs = [self._leaves[i] for i in self._inputs]
        self.constants = [self._leaves[i] for i in self._constants]

    @property
    def name(self) -> str:
        """Return the function's name, looking through a `functools.partial`."""
        f = getattr(self.f, "func", self.f)
        return str(getattr(f, "__name__", type(f).__name__))

    def arrays(self) -> tuple[list[Array], list[Array]]:
        """Return `inputs` and `constants` on the device, to run the function with."""
        abstract = jax.ShapeDtypeStruct | jax.core.Tracer
        if any(isinstance(leaf, abstract) for leaf in self._leaves):
            raise arguments.error(
                TypeError,
                f"{self.tool} runs the function, so it needs values and not only shapes. Pass "
                "typical arrays, and call it outside `jit`, `vmap` and `grad`.",
            )
        return list(map(jnp.asarray, self.inputs)), list(map(jnp.asarray, self.constants))

    def args(self, inputs: Sequence[Array], constants: Sequence[Array]) -> PyTree:
        """Rebuild the function's positional arguments around these arrays."""
        leaves = replaced(self._leaves, self._inputs + self._constants, [*inputs, *constants])
        return jax.tree.unflatten(self._structure, leaves)

    def call(self, inputs: Sequence[Array], constants: Sequence[Array]) -> Call:
        """Return the `Call` that `forward_laplacian` would make with these arrays."""
        args, argnums = self.args(inputs, constants), self.options["argnums"]
        return Call.of("forward_laplacian", self.f, args, {}, argnums, self.options["has_aux"])

    def seed(self, call: Call) -> Seed:
        """Return the inputs' initial derivatives, from the options `weights`, `a` and `b`."""
        return seed_with_gradient(call, *(self.options[name] for name in ("weights", "a", "b")))

    def transformed(
        self, inputs: Sequence[Array], constants: Sequence[Array], **other: Any
    ) -> tuple[PyTree, list[Array]]:
        """Run `forward_laplacian` with `other` options overridden.

        Return its outputs, and the arrays among its aux.
        """
        result = forward_laplacian(self.f, **self.options | other)(*self.args(inputs, constants))
        outputs, aux = result if self.options["has_aux"] else (result, None)
        return outputs, list(filter(_is_array, jax.tree.leaves(aux)))

    def plain(self) -> ClosedJaxpr:
        """Return the jaxpr of the function itself, without derivatives."""

        def run(inputs: list[Array], constants: list[Array]) -> PyTree:
            call = self.call(inputs, constants)
            leaves, structure = flatten_to_triples(call.inputs)
            return call.fn(structure.unflatten(x.x if is_triple(x) else x for x in leaves))[0]

        return jax.make_jaxpr(run)(self.inputs, self.constants)

    def trace(
        self,
        adapt: Callable[[Interpreter], Interpreter],
        read: Callable[[PyTree], PyTree] = lambda y: y,
        scheduled: bool = False,
    ) -> ClosedJaxpr:
        """Trace the forward pass, and return the jaxpr of `read(outputs)`.

        `adapt` may replace the interpreter, for instance by one that records its steps. No limit on
        memory applies. Unless `scheduled`, neither do the default windows and blocks.
        """
        chunk_size = self.options["chunk_size"] or (None if scheduled else ONE_WINDOW)
        precision, axis_name = self.options["jacobian_precision"], self.options["axis_name"]
        options = Options(self.options["sparsity_threshold"], chunk_size, precision, axis_name)

        def unlimited(interpreter: Interpreter) -> Interpreter:
            return adapt(replace(interpreter, most_bytes=math.inf))

        def run(inputs: list[Array], constants: list[Array]) -> PyTree:
            call = self.call(inputs, constants)
            return read(call.propagate(options, self.seed(call), unlimited)[0])

        return jax.make_jaxpr(run)(self.inputs, self.constants)


def _is_array(leaf: object) -> bool:
    """Say whether `jit` would trace `leaf` as an array. A Python scalar does not count."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
