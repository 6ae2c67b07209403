"""What Triton and XLA make of the kernels for a GPU, which need not be there."""

import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks import models
from benchmarks.h100 import __main__ as command
from benchmarks.h100 import device, launches
from benchmarks.h100.trial import modelled_trials
from sparselap.kernels.runtime import launch
from sparselap.kernels.runtime.build import build
from sparselap.kernels.runtime.functions import COMPILED, function
from tests.kernels import blocks
from tests.kernels.blocks import block, fused, kernels_in, point, sources

pytestmark = pytest.mark.cuda


def built(source, capability):
    """The first tiling that fits and spills nothing in its inner loop."""
    batched, most = (True,) * len(source.inputs), {80: 163, 90: 227}[capability] * 1024
    each = (build(source, tiling, batched, capability) for tiling in source.tilings)
    return next((x for x in each if x.shared_bytes <= most and not x.spills), None)


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize(
    ("model", "n", "capability"),
    [
        (models.psiformer, 42, 90),
        (models.lapnet, 100, 90),
        (models.ferminet, 30, 80),
        (models.solid, 32, 80),
    ],
)
def test_every_kernel_fits_without_spilling(model, n, precision, capability):
    fn, params, walkers = model(n, 1, layers=2)
    with jax.default_matmul_precision(precision):
        found = sources(fn, params, walkers[0], argnums=1)
    assert len(found) > 2 and not [x.name for x in found if not built(x, capability)]


@pytest.mark.parametrize("rows", [2, 256])
def test_attention_fits_at_any_size(rows):
    def fn(x):
        return blocks.ATTENTION["masked"](*(blocks.mixed(x, rows, 128, i) for i in range(3)), 2)

    (source,) = sources(fn, point(8))
    assert built(source, 80) and built(source, 90)


@pytest.mark.parametrize("capability", [80, 90])
def test_products_are_rounded_or_split(capability):
    def ptx(precision):
        with jax.default_matmul_precision(precision):
            return {x.name: built(x, capability).ptx for x in sources(block, point(5))}

    def products(text):
        return len(re.findall(r"mma\S*\.tf32", text))

    loose, precise = ptx("default"), ptx("highest")
    assert loose["sparselap_determinant"] == precise["sparselap_determinant"]
    for name in ("sparselap_rows", "sparselap_attention"):
        assert "cvt.rna.tf32.f32" in loose[name] and "cvt.rna.tf32.f32" in precise[name]
        assert products(precise[name]) >= 1.5 * products(loose[name]) > 0


def test_each_operand_of_a_tf32_dot_is_rounded_first():
    found = [x for x in sources(block, point(5)) if not x.precise]
    for source, code in ((x, code) for x in found for code in x.codes):
        text = "\n".join(code.lines)
        for operand in np.ravel(re.findall(r"tf32_dot\((\w+), (\w+),", text)):
            (made,) = re.findall(rf"\b{operand} = (.*)", text)
            load = re.match(r"tl.load\(x(\d+)", made)
            assert source.inputs[int(load[1])].part == "high" if load else "to_tf32(" in made
    assert len(found) > 1
    assert "reduce_precision" in device.lower(fused(block), point(5)).as_text()


def test_an_h100_gets_each_kernel_once_and_a_tpu_none():
    fn, xs = jax.vmap(fused(block)), point(8, 5)
    kinds = [x.kind for x in launches.launches(device.lower(fn, xs).compile().as_text())]
    assert sorted(x for x in kinds if "sparselap" in x) == sorted(map(repr, kernels_in(fn, xs)))
    assert "triton" not in jax.jit(fn).trace(xs).lower(lowering_platforms=("tpu",)).as_text()


def test_a_cpu_runs_the_bodies():
    x = jax.device_put(point(5), jax.devices("cpu")[0])
    assert "custom_call @triton" not in jax.jit(fused(block)).lower(x).as_text()
    blocks.assert_near(jax.jit(fused(block))(x), blocks.exact(block, x))


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_walkers_need_no_collective(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, spec = Mesh(device.mesh(4).devices, "gpu", axis_types=(kind,)), PartitionSpec("gpu")
    fn = jax.vmap(fused(block))
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec)
    xs = jax.ShapeDtypeStruct((44, 5), np.float32, sharding=NamedSharding(mesh, spec))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(fn).trace(xs)
    lowered = traced.lower(lowering_platforms=("cuda",))
    assert "CustomSPMDPartitioning" not in lowered.as_text()  # It would miss the persistent cache.
    text = lowered.compile().as_text()
    calls = re.findall(r"= \(?f32\[(\d+),.*triton_kernel_call", text)
    assert len(calls) >= 3 and set(calls) == {"11"}
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)


def test_walkers_that_xla_shards_need_no_collective():
    mesh = Mesh(device.mesh(4).devices.reshape(2, 2), ("a", "b"))
    xs = jax.ShapeDtypeStruct((44, 5), np.float32, sharding=NamedSharding(mesh, PartitionSpec("b")))
    text = jax.jit(jax.vmap(fused(block))).lower(xs).compile().as_text()
    assert set(re.findall(r"= \(?f32\[(\d+),.*triton_kernel_call", text)) == {"22"}
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)


def test_a_partly_manual_mesh_runs_the_bodies():
    mesh, spec = Mesh(device.mesh(4).devices.reshape(2, 2), ("a", "b")), PartitionSpec("a")
    fn = jax.shard_map(
        jax.vmap(fused(block)), mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"a"}
    )
    xs = jax.ShapeDtypeStruct((8, 5), np.float32, sharding=NamedSharding(mesh, spec))
    assert "triton_kernel_call" not in jax.jit(fn).lower(xs).compile().as_text()


def test_the_call_is_the_one_that_jax_triton_makes(monkeypatch):
    """`jaxlib.gpu_triton` is not public, and jax-triton is its makers' own client."""
    import jax_triton
    from jaxlib import gpu_triton

    (source,) = sources(lambda x: jnp.tanh(blocks.dense(blocks.mixed(x, 3, 16), 16)), point(16))
    tiling, batched = source.tilings[0], (False,) * len(source.inputs)
    ours, heard = build(source, tiling, batched, 90), []
    make = gpu_triton.TritonKernel

    def kernel(*args):
        heard.append(args)
        return make(*args[:4], ours.ptx, "", *args[6:])  # It compiles its own, with other options.

    monkeypatch.setattr(gpu_triton, "TritonKernel", kernel)
    monkeypatch.setattr(gpu_triton, "get_compute_capability", lambda _: 90)

    def theirs(*arrays):
        return jax_triton.triton_call(
            *arrays,
            kernel=function(source.text(tiling, batched), source.name, COMPILED),
            out_shape=[jax.ShapeDtypeStruct((n,), np.float32) for n in source.written(tiling)],
            grid=3,
            name=source.name,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    module = device.lower(
        theirs, *(point(source.inputs[i].size) for i in source.read(tiling))
    ).compiler_ir()
    (call,) = (op for op in list(module.body)[-1].regions[0].blocks[0] if "triton" in str(op))
    opaque = zlib.decompress(call.attributes["backend_config"].value_bytes)
    assert opaque == zlib.decompress(
        launch.opaque(ours, tiling.warps, 3, len(source.signature(tiling)))
    )
    assert heard[0] == (*heard[1][:4], heard[0][4], heard[0][5], *heard[1][6:])


def test_the_model_charges_a_kernel_its_work(capsys):
    command.main("psiformer-42 --small --walkers 4096 --methods kernels --top 99".split())
    lines = capsys.readouterr().out.splitlines()
    rows = [x.split(" | ") for x in lines if x.startswith("| `")]
    assert "not a measurement" in lines[0] and [row[1] for row in rows] == ["default", "highest"]
    assert float(rows[0][3]) > 0 and float(rows[0][6]) < float(rows[1][6])
    assert {"sparselap_rows", "sparselap_attention"} < {word for x in lines for word in x.split()}


def test_the_model_takes_your_own_file_and_the_body_where_that_is_faster(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(
        "from benchmarks import models\ndef make(): return models.pinn(3, 1, hidden=(64, 64))"
    )
    flags = "--walkers 4096 --methods sparselap kernels --precisions default --top 99"
    command.main([f"{file}:make", *flags.split()])
    out = capsys.readouterr().out
    plain, kernels = (float(x.split(" | ")[6]) for x in out.splitlines() if x.startswith("| `"))
    assert "lower bounds" in out and "sparselap_rows" not in out and kernels <= 1.05 * plain


def test_a_body_is_judged_as_it_runs_inside_a_program():
    """Alone, XLA would fuse this sum into the dot, and so beat the kernel."""

    def fn(x):
        a, b = (blocks.mixed(x, 8, 256, seed).cumsum(0) for seed in range(2))
        return (a + blocks.dense(b, 256)).cumsum(0)

    with modelled_trials():
        assert "triton_kernel_call" in device.lower(jax.vmap(fused(fn)), point(1024, 96)).as_text()
