"""`cond`, `switch` and `checkpoint`."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from sparselap.interpreter import meshes
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.rules.ports import Packed, Port, pack, traced, unpack, widened
from sparselap.interpreter.walk import Rule, Site, plain


def _cond(site: Site, index: Jet, *operands: Jet) -> list[Jet | Any]:
    """Each output's mask is the union over the branches."""
    branches, platforms = site.params["branches"], site.params.get("branches_platforms")

    def run(k: int) -> list[Jet | Any]:
        return site.call(branches[k], [plain(jet) for jet in operands], site.node.inputs[1:])

    possible = list(range(len(branches)))
    if (known := site.static(0)) is not None:
        possible = [int(known.clip(0, len(branches) - 1))]
    elif platforms:
        # `jnp.diagonal` has a dense variant for Pallas kernels, which no XLA back end takes.
        possible = [k for k in possible if platforms[k] != ("mosaic",)]
    if len(possible) == 1 and not (platforms and platforms[possible[0]]):
        return run(possible[0])

    walks = {k: traced(partial(run, k)) for k in possible}
    ports = [Port()] * len(site.node.outputs)
    for results, _ in walks.values():
        ports = widened(ports, results)

    def packed(k: int) -> list[Packed]:
        return pack(ports, walks[k][1]())

    if platforms:
        named = {
            name: partial(packed, k) for k in possible for name in platforms[k] or ("default",)
        }
        return unpack(ports, lax.platform_dependent(**named))
    return unpack(ports, meshes.switch(index.value, [partial(packed, k) for k in possible]))


def _checkpoint(site: Site, *operands: Jet) -> list[Jet | Any]:
    """An outer `grad` recomputes the Jacobians too, and they are most of the memory."""
    run = partial(
        site.call, site.params["jaxpr"], [plain(jet) for jet in operands], site.node.inputs
    )
    prevent_cse = np.any(site.params["prevent_cse"]).item()
    return jax.checkpoint(lambda: run(), prevent_cse=prevent_cse, policy=site.params["policy"])()


RULES: dict[str, Rule] = {"cond": _cond, "remat2": _checkpoint}
