"""Every transform goes through this file: it traces a function, seeds its inputs and walks it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from sparselap import compat, custom_hessian
from sparselap.frontend import arguments, folx
from sparselap.frontend.marked import is_marked
from sparselap.frontend.options import Options
from sparselap.frontend.seeds import Seed
from sparselap.interpreter import closures, rules
from sparselap.interpreter.execution import schedule
from sparselap.interpreter.jet import Jet, Result, value_of
from sparselap.interpreter.location import our_fault, user_line
from sparselap.interpreter.pushforwards import replaced
from sparselap.interpreter.walk import Interpreter, RuleSet, default_settings
from sparselap.sparsity import Directions
from sparselap.triple import flatten_to_triples, is_triple

RULES = RuleSet(
    (*custom_hessian.MATCHERS, *rules.MATCHERS),
    rules.BY_NAME | custom_hessian.BY_NAME,
    rules.FALLBACK,
)
SCOPE = "sparselap.transform"  # The named scope of every equation that a transform makes.
_WEIGHTED = ("forward_laplacian", "laplacian")  # These take a marked input's weights.
_AS_IN_JAX = ("jacobian", "hessian")  # By default, these differentiate the first argument.
_MOST_BYTES = 1e12  # No device holds one array of this size.


@dataclass(frozen=True)
class Call:
    """A call is the user's function with its arguments, ready to be transformed.

    `fn` takes only the arguments that are differentiated, and closes over all others.
    """

    fn: Callable[[PyTree], tuple[PyTree, PyTree]]  # inputs -> (outputs, aux)
    inputs: PyTree  # One argument, or a tuple of them, as `jax.grad` would return its gradient.
    positional: tuple[PyTree, ...]  # The same, always as a tuple.
    # The function's traces, by the mesh axes that the seeds vary along. They are kept because a
    # function with state must be called only once.
    traces: dict[frozenset[Hashable], tuple[Any, ...]] = field(default_factory=dict)
    weights: Sequence[Array] | None = None  # Those of marked inputs.

    @classmethod
    def of(
        cls,
        name: str,
        f: Callable[..., PyTree],
        args: Sequence[PyTree],
        kwargs: dict[str, PyTree],
        argnums: arguments.Argnums,
        has_aux: bool,
    ) -> "Call":
        """Return the call `f(*args, **kwargs)`, with the arguments at `argnums` checked as its
        inputs.

        `name` is the transform's, for error messages.
        """
        if any(map(is_marked, jax.tree.leaves(args, is_marked))):
            return cls._of_marked(name, partial(f, **kwargs), args, argnums, has_aux)
        argnums = 0 if argnums is None and name in _AS_IN_JAX else argnums
        seeded = any(map(is_triple, jax.tree.leaves(args, is_triple)))
        chosen = arguments.positions(
            argnums, len(args), name, seeded or name == "forward_laplacian"
        )
        single = len(chosen) == 1 and not np.iterable(argnums)
        first = next(filter(is_triple, jax.tree.leaves([args[i] for i in chosen], is_triple)), None)

        def checked(i: int) -> PyTree:
            """Return argument `i`, with each leaf checked and converted to an input."""

            def check(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
                label = f"argument {i}{jax.tree_util.keystr(path)}"
                if first is None:
                    return arguments.real_input(leaf, label)
                return arguments.triple_input(leaf, label, first) if is_triple(leaf) else leaf

            return jax.tree.map_with_path(check, args[i], is_leaf=is_triple)

        def fn(inputs: PyTree) -> tuple[PyTree, PyTree]:
            try:
                result = f(*replaced(args, chosen, [inputs] if single else inputs), **kwargs)
            except (TypeError, ValueError, IndexError, AttributeError):
                for label, argument in (*enumerate(args), *kwargs.items()):  # A likely cause.
                    arguments.refuse_foreign(argument, f"argument {label}")
                raise
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise arguments.error(
                    TypeError,
                    f"with has_aux=True the function must return a pair (output, aux), but it "
                    f"returned {jax.tree.structure(result)}. Return a pair, or drop `has_aux`.",
                )
            return (result[0], result[1]) if has_aux else (result, None)

        values = tuple(map(checked, chosen))
        return cls(fn, values[0] if single else values, values)

    @classmethod
    def _of_marked(
        cls,
        name: str,
        f: Callable[..., PyTree],
        given: PyTree,
        argnums: arguments.Argnums,
        has_aux: bool,
    ) -> "Call":
        """Return the call whose inputs are the leaves of `given` that `make_laplacian_input` has
        marked."""
        leaves, structure = jax.tree.flatten(given, lambda x: is_marked(x) or is_triple(x))
        marks = {i: leaf for i, leaf in enumerate(leaves) if is_marked(leaf)}
        if argnums is not None or any(map(is_triple, leaves)):
            raise arguments.error(
                TypeError,
                f"{name} got an input from `make_laplacian_input`, and `argnums` or a Triple too. "
                "Choose what to differentiate in one way only.",
            )

        def unmarked(*xs: Array) -> PyTree:
            return f(*jax.tree.unflatten(structure, replaced(leaves, marks, xs)))

        chosen = range(len(marks)) if len(marks) > 1 else 0
        call = cls.of(name, unmarked, [mark.x for mark in marks.values()], {}, chosen, has_aux)
        if all(mark.weights is None for mark in marks.values()):
            return call
        if name not in _WEIGHTED:
            raise arguments.error(
                TypeError,
                f"the marked input has `weights`, which {name} does not take. Drop them, or use "
                "`forward_laplacian`.",
            )
        ones = (jnp.ones((), m.dtype) if m.weights is None else m.weights for m in marks.values())
        return replace(call, weights=list(ones))

    def propagate(
        self,
        options: Options,
        seed: Seed = Seed(),
        adapt: Callable[[Interpreter], Interpreter] = lambda interpreter: interpreter,
    ) -> tuple[PyTree, PyTree]:
        """Walk the function, and return its outputs and its aux.

        Each output that has derivatives is a `Jet`. `seed` gives the inputs' Jacobians and
        Laplacians, and a diagnostic may `adapt` the interpreter before it runs.
        """
        if self.weights:
            if any(x is not None for x in vars(seed).values()):
                raise arguments.error(
                    TypeError,
                    "both the marked input and the transform have `weights`. Multiply the two, and "
                    "pass them once.",
                )
            seed = Seed(self.weights)
        if seed.metric and seed.metric.is_full:
            options = options.dense()
        leaves, structure = flatten_to_triples(self.inputs)
        triples = {i: leaf.x for i, leaf in enumerate(leaves) if is_triple(leaf)}
        moving = triples or dict(enumerate(leaves))
        traced: list[Any] = []  # What `make_jaxpr` cannot return: structures, and aux's strings.

        def flat(*xs: Array) -> tuple[list[Array], list[jax.core.Tracer]]:
            """Call the function on flat inputs, and return flat outputs and the aux's tracers."""
            outputs, aux = self.fn(structure.unflatten(replaced(leaves, moving, xs)))
            extras, aux_structure = jax.tree.flatten(aux)
            arrays = {i: x for i, x in enumerate(extras) if isinstance(x, jax.core.Tracer)}
            rest = [None if i in arrays else extra for i, extra in enumerate(extras)]
            traced[:] = jax.tree.structure(outputs), aux_structure, rest
            return jax.tree.leaves(outputs), list(arrays.values())

        seeded = [leaves[i] for i in moving]
        seeds_vary = seed.varying(seeded)
        values = [compat.vary(x, seeds_vary) for x in moving.values()]
        if seeds_vary not in self.traces:
            self.traces[seeds_vary] = closures.trace(flat, *values), *traced
        function, out_structure, aux_structure, rest = self.traces[seeds_vary]
        graph = function.graph
        avals = [value.aval for value in graph.inputs[: len(values)]]
        split = out_structure.num_leaves

        axes = [compat.varying(aval) for aval in avals] or [frozenset()]
        metric = seed.metric and replace(
            seed.metric, a=compat.vary(seed.metric.a, frozenset.intersection(*axes))
        )
        directions = Directions(
            seed.count(seeded), options.threshold, largest=graph.largest(), metric=metric
        )
        varying = frozenset.union(*axes)
        interpreter = Interpreter(
            RULES, directions, options.jacobian_precision, varying=varying, most_bytes=_MOST_BYTES
        )
        seeds = partial(seed.jets, seeded, values)
        program = schedule.Program(function, values, seeds, graph.outputs[:split])
        if options.kernels:
            from sparselap.kernels.hook import walk_with_kernels  # It imports Triton.

            interpreter = replace(interpreter, hook=walk_with_kernels)

        def walk() -> list[Result]:
            # Off the inputs' mesh, `vmap` could not shard our own arrays.
            with default_settings(), compat.on_mesh_of(avals):
                results = schedule.run(
                    adapt(interpreter), program, options.chunk_size, options.axis_name
                )
            return [
                result if isinstance(result, Jet | Array) else jnp.asarray(result, value.dtype)
                for result, value in zip(results, graph.outputs, strict=True)
            ]

        # The walk inlines JAX's own `jit`s, and some of them make a harmless NaN on the way. Inside
        # a `jit` of ours, JAX's checks see only the results.
        checks = jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]
        results = jax.jit(walk)() if checks else walk()
        extras = map(value_of, results[split:])
        aux = aux_structure.unflatten([next(extras) if x is None else x for x in rest])
        return out_structure.unflatten(results[:split]), aux


def transform(
    name: str,
    compute: Callable[[Call], tuple[PyTree, PyTree]],
    f: Callable[..., PyTree],
    argnums: arguments.Argnums,
    has_aux: bool,
) -> Callable[..., PyTree]:
    """Return the transformed function that users call, for the transform called `name`.

    It makes a `Call` of `f` from its arguments, and `compute(call)` gives its result and its aux.
    """
    arguments.check_function(f)

    def transformed(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if "weights" in kwargs:
            folx.check_weights_keyword(f)
        # Indices and masks are worked out on the host, which is no transfer of the user's data.
        with (
            jax.transfer_guard("allow"),
            our_fault(user_line, f"in `{name}`"),
            jax.named_scope(SCOPE),
        ):
            result, aux = compute(Call.of(name, f, args, kwargs, argnums, has_aux))
        return (result, aux) if has_aux else result

    transformed.__name__ = transformed.__qualname__ = f"{name}({getattr(f, '__name__', 'f')})"
    return transformed
