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

RULES = RuleSet((*custom_hessian.PATTERNS, *rules.PATTERNS), rules.BY_NAME, rules.FALLBACK)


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
        chosen = arguments.positions(argnums, len(args), name)
        single = len(chosen) == 1 and not np.iterable(argnums)

        def checked(i: int) -> Any:
            return jax.tree.map_with_path(
                lambda path, leaf: arguments.real_input(
                    leaf, f"argument {i}{jax.tree_util.keystr(path)}"
                ),
                args[i],
            )

        def fn(inputs: Any) -> tuple[Any, Any]:
            changed = dict(zip(chosen, [inputs] if single else inputs, strict=True))
            result = f(*(changed.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    arguments.located(
                        f"with has_aux=True the function must return a pair (output, aux), but it "
                        f"returned {jax.tree.structure(result)}. Return a pair, or drop `has_aux`."
                    )
                )
            return (result[0], result[1]) if has_aux else (result, None)

        return cls(fn, checked(chosen[0]) if single else tuple(map(checked, chosen)))

    def propagate(
        self, threshold: Threshold, weights: Sequence[Array] | None = None
    ) -> tuple[Any, Any]:
        """The outputs, with a `Jet` for each leaf that has derivatives, and the plain aux."""
        leaves, structure = jax.tree.flatten(self.inputs)
        traced: list[Any] = []  # What `make_jaxpr` cannot return: the structure, and aux's strings.

        def flat(*xs: Array) -> tuple[list[Any], list[Any]]:
            outputs, aux = self.fn(structure.unflatten(xs))
            extras, aux_structure = jax.tree.flatten(aux)
            arrays = {i: x for i, x in enumerate(extras) if isinstance(x, jax.core.Tracer)}
            rest = [None if i in arrays else extra for i, extra in enumerate(extras)]
            traced.extend((jax.tree.structure(outputs), aux_structure, rest))
            return jax.tree.leaves(outputs), list(arrays.values())

        jaxpr = jax.make_jaxpr(flat)(*leaves)
        *firsts, count = accumulate((leaf.size for leaf in leaves), initial=0)
        directions = Directions(count, threshold)
        seeds = zip(leaves, firsts, weights or [None] * len(leaves), strict=True)
        jets = [Jet(x, sparsity.seed(directions, x, first, weight)) for x, first, weight in seeds]
        out_structure, aux_structure, rest = traced
        graph = flatten(jaxpr, [Value(aval, tracked=True) for aval in jaxpr.in_avals])
        split = out_structure.num_leaves
        results = Interpreter(RULES, directions).run(graph, jets, wanted=graph.outputs[:split])
        results = [
            result if isinstance(result, Jet | Array) else jnp.asarray(result, value.dtype)
            for result, value in zip(results, graph.outputs, strict=True)
        ]
        extras = map(value_of, results[split:])
        aux = aux_structure.unflatten([next(extras) if x is None else x for x in rest])
        return out_structure.unflatten(results[:split]), aux
