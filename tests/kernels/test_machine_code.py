"""The kernels' machine code for an H100, which need not be there."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks import models
from sparselap.kernels.runtime import build as builder
from sparselap.kernels.runtime.chips import H100
from tests.kernels import blocks
from tests.kernels.blocks import dense, mixed, point, sources
from tests.kernels.machine_code import Program, assemblers

pytestmark = pytest.mark.cuda
precisions = pytest.mark.parametrize("precision", ["default", "highest"])


def built(source, tiling, build=builder.build):
    return build(source, tiling, (True,) * len(source.inputs), H100.capability)


def layer(inner, precision, finish=jnp.tanh):
    with jax.default_matmul_precision(precision):
        (source,) = sources(lambda x: finish(dense(mixed(x, 2, inner), 256)), point(126))
    return source


def psiformer(kind, precision):
    """The last such kernel of a Psiformer, which reads dense Jacobians alone."""
    fn, params, walkers = models.psiformer(42, 1, layers=2)
    with jax.default_matmul_precision(precision):
        return [x for x in sources(fn, params, walkers[0], argnums=1) if x.kind == kind][-1]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: layer(82, "default"), id="ragged loop"),
        pytest.param(lambda: layer(1024, "default"), id="long loop"),
        pytest.param(lambda: layer(1024, "highest"), id="precise"),
        pytest.param(lambda: psiformer("attention", "default"), id="attention"),
        pytest.param(lambda: psiformer("determinant", "default"), id="determinant"),
    ],
)
def test_no_tiling_holds_the_wgmma_race(make):
    source = make()
    texts = [x for tiling in source.tilings if "wgmma" in (x := built(source, tiling).ptx)]
    assert texts and not any(re.search(r"wait_group\.sync\.aligned\s+[1-9]", x) for x in texts)
    assert not [
        race for x in texts for ptxas in assemblers() for race in Program.of(x, ptxas).races()
    ]


def test_the_check_finds_the_race_in_tritons_own_code(monkeypatch):
    monkeypatch.setattr(builder, "_synchronous", lambda ptx: ptx)
    source = layer(1024, "default")
    programs = (Program.of(built(source, x, builder.build.__wrapped__).ptx) for x in source.tilings)
    assert any(program.races() for program in programs)


@precisions
@pytest.mark.parametrize("finish", [jnp.tanh, blocks.layer_norm], ids=["tanh", "norm"])
def test_a_layer_takes_wgmma_once_with_two_blocks_on_an_sm(finish, precision):
    source = layer(1024, precision, finish)
    tiling = source.tilings[0]
    result = built(source, tiling)
    program = Program.of(result.ptx)
    assert not result.spills and not program.count("HMMA")
    assert program.blocks(tiling.warps, result.shared_bytes) >= 2
    wanted = math.prod(side for _, side in tiling.sides) * (3 if source.precise else 1)
    assert program.outer_loop().wgmma_products(tiling.warps) == wanted


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("attention", "default"), ("attention", "highest"), ("determinant", "default")],
)
def test_no_dot_is_computed_twice_and_two_blocks_fit(kind, precision):
    source = psiformer(kind, precision)
    tiling = source.tilings[0]
    result = built(source, tiling)
    program = Program.of(result.ptx)
    assert not result.spills and program.blocks(tiling.warps, result.shared_bytes) >= 2
    wanted = sum(math.prod(map(tiling.side, dot.sides)) for dot in source.code(tiling).dots)
    assert program.wgmma_products(tiling.warps) == wanted * (3 if source.precise else 1)


@pytest.mark.parametrize("kind", ["attention", "determinant"])
def test_only_jacobians_are_loaded_for_each_direction(kind):
    source = psiformer(kind, "default")
    tiling = source.tilings[0]
    loads = source.code(tiling).loads
    assert not [x for x in loads if not x.streamed and "d" in {axis.name for axis in x.repeats}]
    loop = Program.of(built(source, tiling).ptx).outer_loop()
    assert not loop.count("(LDL|STL)") and loop.count("BAR") <= 15
