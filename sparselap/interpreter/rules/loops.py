"""These rules keep a `scan` or a `while` a loop, so the program's size ignores the trip count.

Only a short scan whose carry is sparse by run-time indices is unrolled, since it would turn dense.
Three steps of `x = x[jnp.argsort(x)]` become three gathers, while a hundred stay a loop. For a
sparse matrix, any short scan is, so that a few time steps of a stencil keep their exact pattern.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree

from sparselap import compat, sparsity
from sparselap.interpreter.jet import Jet, Result, is_jet
from sparselap.interpreter.rules.jet_formats import (
    JetFormat,
    Packed,
    carry_formats,
    pack,
    unpack,
)
from sparselap.interpreter.rules.scan_rows import scan_like, with_rows_hoisted
from sparselap.interpreter.walk import Rule, Site, plain

_MOST_UNROLLED = 32  # Copies of a body, over all nested loops. Each is traced and compiled.


def _while(site: Site, *operands: Jet) -> list[Result]:
    """Run a `while` loop whose carry holds jets. Its condition sees only their values."""
    tests, constants = site.params["cond_nconsts"], site.params["body_nconsts"]
    if site.params["cond_jaxpr"].out_avals[0].shape:
        return site.interpret(partial(_until_all_stop, site), *operands)
    items = [plain(jet) for jet in operands]
    fixed, initial = items[tests : tests + constants], items[tests + constants :]

    def step(carry: list[Result], _: PyTree) -> list[Result]:
        return site.call(
            site.params["body_jaxpr"], fixed + carry, site.node.inputs[tests : tests + constants]
        )

    def test(carry: list[Packed]) -> Result:
        return site.call(
            site.params["cond_jaxpr"], site.arguments[:tests] + [parts[0] for parts in carry]
        )[0]

    *_, (formats, _, again) = carry_formats(initial, step)
    final = lax.while_loop(test, lambda carry: pack(formats, again(carry)), pack(formats, initial))
    return unpack(formats, final)


def _until_all_stop(site: Site, *args: Array) -> list[Array]:
    """Run a batched `while`, which has a condition for each example, as a loop with only one."""
    tests, constants = site.params["cond_nconsts"], site.params["body_nconsts"]
    test, step = (jaxpr_as_fun(site.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))

    def body(carry: list[Array]) -> list[Array]:
        (going,) = test(*args[:tests], *carry)
        return [
            lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)
            for new, old in zip(step(*args[tests : tests + constants], *carry), carry, strict=True)
        ]

    return lax.while_loop(
        lambda carry: test(*args[:tests], *carry)[0].any(), body, list(args[tests + constants :])
    )


def _scan(site: Site, *operands: Jet) -> list[Result]:
    """Run a `scan` whose carry, inputs and outputs hold jets."""
    constants, carried = compat.scan_counts(site.params)
    items = [plain(jet) for jet in operands]
    if site.params["length"] and (rewritten := with_rows_hoisted(site, operands)):
        return site.call(rewritten, items, site.node.inputs)
    fixed, initial = items[:constants], items[constants : constants + carried]
    scanned = [_rows(item) for item in items[constants + carried :]]
    xs = [arrays for arrays, _ in scanned]
    stacked: list[JetFormat] = []

    def step(site: Site, carry: list[Result], row: list[PyTree]) -> list[Result]:
        row = [rebuild(*arrays) for (_, rebuild), arrays in zip(scanned, row, strict=True)]
        inputs = fixed + carry + row
        graph = site.flatten(site.params["jaxpr"], inputs, site.node.inputs[:constants])
        for i in range(constants + carried, len(inputs)):
            graph.inputs[i].stack = site.node.inputs[i]
        return site.interpreter.run(graph, inputs, nested=True)

    any_row = jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape[1:]), xs)
    copies = site.interpreter.copies * site.params["length"]
    repeated = replace(site, interpreter=replace(site.interpreter, copies=copies))
    short = carried and 0 < copies <= _MOST_UNROLLED
    if short and site.interpreter.directions.for_matrix:
        return repeated.interpret(partial(_unrolled, site), *operands)
    may_unroll = short and _may_index_at_run_time(site, items)
    if may_unroll and (site.params["length"] == 1 or _is_indexed_at_run_time(initial)):
        return repeated.interpret(partial(_unrolled, site), *operands)
    # The first trace of the body shows whether to unroll. A trace for that alone would double the
    # time with each level of nesting.
    walk = partial(step, repeated if may_unroll else site)
    for formats, results, again in carry_formats(initial, walk, any_row):  # noqa: B007
        if may_unroll and _is_indexed_at_run_time(results[:carried]):
            return repeated.interpret(partial(_unrolled, site), *operands)

    def body(carry: list[Packed], row: list[PyTree]) -> tuple[list[Packed], list[Packed]]:
        results = again(carry, row)
        stacked[:] = [JetFormat().widened(y) for y in results[carried:]]
        return pack(formats, results[:carried]), pack(stacked, results[carried:])

    final, ys = scan_like(site, body, pack(formats, initial), xs)
    return unpack(formats, final) + [
        form.unpack_stacked(y) for form, y in zip(stacked, ys, strict=True)
    ]


def _is_indexed_at_run_time(items: Sequence[Result]) -> bool:
    """Tell whether any Jacobian's sparsity pattern depends on traced indices."""
    return any(is_jet(x) and sparsity.is_indexed_at_run_time(x.jacobian) for x in items)


def _may_index_at_run_time(site: Site, operands: Sequence[Result]) -> bool:
    """Tell whether a scan's operands are sparse by run-time indices, or its body may use such."""
    names = {eqn.primitive.name for eqn in compat.equations(site.node.eqn)}
    indexing = ("gather", "scatter-add", "sort", "top_k")
    return _is_indexed_at_run_time(operands) or not names.isdisjoint(indexing)


def _unrolled(site: Site, *args: Array) -> list[Array]:
    """Compute a scan by a Python loop over its steps."""
    constants, carried = compat.scan_counts(site.params)
    carry, order = args[constants : constants + carried], -1 if site.params["reverse"] else 1
    outputs = []
    for i in range(site.params["length"])[::order]:
        row = (lax.index_in_dim(x, i, keepdims=False) for x in args[constants + carried :])
        results = jaxpr_as_fun(site.params["jaxpr"])(*args[:constants], *carry, *row)
        carry = results[:carried]
        outputs.append(results[carried:])
    return [*carry, *(jnp.stack(rows) for rows in zip(*outputs[::order], strict=True))]


def _rows(item: Result) -> tuple[list[PyTree], Callable[..., Result]]:
    """Return arrays to scan over, and the function from one row of each to that row's jet."""
    if not isinstance(item, Jet):
        return [item], lambda row: row
    arrays, rebuild = sparsity.unstack(item.jacobian)

    def row(value: Array, laplacian: Array | None, active: Array | None, *arrays: Array) -> Jet:
        return Jet(value, rebuild(*arrays), laplacian, active=active)

    active = None if item.active is None else item.full_activity()
    return [item.value, item.laplacian, active, *arrays], row


RULES: dict[str, Rule] = {"scan": _scan, "while": _while}
