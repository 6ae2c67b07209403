"""From a user's function and arguments to jets: trace it, seed the inputs, run the interpreter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import arguments, custom_hessian, sparsity
from sparselap.interpreter import rules
from sparselap.interpreter.graph import Value, flatten
from sparselap.interpreter.jet import Jet, value_of
from sparselap.interpreter.walk import Interpreter, RuleSet
from sparselap.sparsity import Directions, Threshold
from sparselap.triple import flatten_to_triples, is_triple

RULES = RuleSet(
    (*custom_hessian.PATTERNS, *rules.PATTERNS),
    rules.BY_NAME | custom_hessian.BY_NAME,
    rules.FALLBACK,
)


@dataclass(frozen=True)
class Call:
    """A function of its differentiated arguments alone; all others are closed over."""

    fn: Callable[[Any], tuple[Any, Any]]  # inputs -> (outputs, aux)
    inputs: Any  # One argument, or a tuple of them, as `jax.grad` would return its gradient.

    @classmethod
    def of(
        cls,
        name: str,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: arguments.Argnums,
        has_aux: bool,
    ) -> "Call":
        seeded = any(map(is_triple, jax.tree.leaves(args, is_triple)))
        chosen = arguments.positions(
            argnums, len(args), name, seeded or name == "forward_laplacian"
        )
        single = len(chosen) == 1 and not np.iterable(argnums)
        first = next(filter(is_triple, jax.tree.leaves([args[i] for i in chosen], is_triple)), None)

        def checked(i: int) -> Any:
            def check(path: Any, leaf: Any) -> Any:
                label = f"argument {i}{jax.tree_util.keystr(path)}"
                if first is None:
                    return arguments.real_input(leaf, label)
                return arguments.triple_input(leaf, label, first) if is_triple(leaf) else leaf

            return jax.tree.map_with_path(check, args[i], is_leaf=is_triple)

        def fn(inputs: Any) -> tuple[Any, Any]:
            changed = dict(zip(chosen, [inputs] if single else inputs, strict=True))
            result = f(*(changed.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise arguments.error(
                    TypeError,
                    f"with has_aux=True the function must return a pair (output, aux), but it "
                    f"returned {jax.tree.structure(result)}. Return a pair, or drop `has_aux`.",
                )
            return (result[0], result[1]) if has_aux else (result, None)

        return cls(fn, checked(chosen[0]) if single else tuple(map(checked, chosen)))

    def propagate(
        self, threshold: Threshold, weights: Sequence[Array] | None = None
    ) -> tuple[Any, Any]:
        """The outputs, with a `Jet` for each leaf that has derivatives, and the plain aux."""
        leaves, structure = flatten_to_triples(self.inputs)
        directions, jets = _seed(leaves, threshold, weights)
        traced: list[Any] = []  # What `make_jaxpr` cannot return: structures, and aux's strings.

        def flat(*xs: Array) -> tuple[list[Any], list[Any]]:
            changed = dict(zip(jets, xs, strict=True))
            outputs, aux = self.fn(
                structure.unflatten(changed.get(i, x) for i, x in enumerate(leaves))
            )
            extras, aux_structure = jax.tree.flatten(aux)
            arrays = {i: x for i, x in enumerate(extras) if isinstance(x, jax.core.Tracer)}
            rest = [None if i in arrays else extra for i, extra in enumerate(extras)]
            traced.extend((jax.tree.structure(outputs), aux_structure, rest))
            return jax.tree.leaves(outputs), list(arrays.values())

        jaxpr = jax.make_jaxpr(flat)(*(jet.value for jet in jets.values()))
        out_structure, aux_structure, rest = traced
        graph = flatten(jaxpr, [Value(aval, tracked=True) for aval in jaxpr.in_avals])
        split = out_structure.num_leaves
        # The user's code has been traced under their settings. Our rules rely on the defaults.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            interpreter = Interpreter(RULES, directions)
            results = interpreter.run(graph, list(jets.values()), wanted=graph.outputs[:split])
        results = [
            result if isinstance(result, Jet | Array) else jnp.asarray(result, value.dtype)
            for result, value in zip(results, graph.outputs, strict=True)
        ]
        extras = map(value_of, results[split:])
        aux = aux_structure.unflatten([next(extras) if x is None else x for x in rest])
        return out_structure.unflatten(results[:split]), aux


def _seed(
    leaves: Sequence[Any], threshold: Threshold, weights: Sequence[Array] | None
) -> tuple[Directions, dict[int, Jet]]:
    """The directions, and a jet for each position in `leaves` that is differentiated."""
    if triples := {i: leaf for i, leaf in enumerate(leaves) if is_triple(leaf)}:
        directions = Directions(len(triples[min(triples)].jacobian.dense_array), threshold)
        return directions, {
            i: Jet(x, sparsity.from_dense(directions, jacobian.dense_array), laplacian)
            for i, (x, jacobian, laplacian) in triples.items()
        }
    *firsts, count = accumulate((leaf.size for leaf in leaves), initial=0)
    directions = Directions(count, threshold)
    return directions, {
        i: Jet(x, sparsity.seed(directions, x, firsts[i], weights[i] if weights else None))
        for i, x in enumerate(leaves)
    }
