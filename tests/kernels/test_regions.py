"""What is fused, what a kernel moves, and what `explain` says of the rest."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from benchmarks import models
from sparselap import compat
from tests.kernels import blocks
from tests.kernels.blocks import block, dense, fused, kernels_in, matrix, mixed, point
from tests.oracle import equations
from tests.snippets import run_examples

D, N, F = 40, 16, 64


def passes(kernel, size):
    """How many times a kernel moves an array of `size`."""
    source = kernel.source
    return source.cost(source.tilings[0], [True] * len(source.inputs), 1).memory_bytes / (4 * size)


def seeded(fn, **options):
    """`fn` of an `(N, F)` array with a dense Jacobian, and then one more dot, which stays XLA's."""

    def run(jacobian):
        h = sparselap.Triple(jacobian[0], jacobian, jacobian[1])
        return fused(lambda h: dense(fn(h), F, seed=7), **options)(h)

    return kernels_in(run, point(D, N, F))


@pytest.mark.parametrize(
    ("fn", "least"),
    [
        (lambda h: jnp.tanh(dense(h, F)), 2),
        (lambda h: h + jax.nn.gelu(dense(h, F)), 3),
        (lambda h: jax.nn.silu(dense(h, F)) * dense(h, F, seed=2), 3),
        (lambda h: blocks.layer_norm(h + jnp.tanh(dense(h, F))), 3),
        (lambda h: blocks.fast_layer_norm(h + dense(h, F)), 3),
        (lambda h: blocks.rms_norm(h + dense(h, F)), 3),
    ],
    ids=["tanh", "residual", "gate", "layer norm", "fast norm", "rms norm"],
)
def test_a_layer_stores_one_jacobian(fn, least):
    kernel, *_ = seeded(fn)
    assert least <= passes(kernel, D * N * F) < least + 0.5
    assert sum(y.shape == (D, N, F) for y in kernel.source.outputs) == 1


@pytest.mark.parametrize("name", ["plain", "masked", "constant bias", "gain by head"])
def test_attention_stores_no_jacobian_of_the_logits(name):
    (kernel,) = seeded(lambda h: blocks.ATTENTION[name](h, h, h, 2).reshape(N, F))
    assert repr(kernel) == "sparselap_attention" and 4 <= passes(kernel, D * N * F) < 4.3


def test_row_local_queries_and_keys_are_read_as_they_are_stored():
    def fn(x):
        q = blocks.local(x, F)
        return blocks.ATTENTION["plain"](q, q, mixed(x, N, F), 2)

    (kernel,) = kernels_in(fused(fn), point(N, 3))
    assert passes(kernel, 3 * N * N * F) < 2.4


def test_a_determinant_reads_its_orbitals_once():
    (kernel,) = kernels_in(
        fused(lambda x: jnp.linalg.slogdet(blocks.matrices(x, 4, N))[1]), point(D)
    )
    assert repr(kernel) == "sparselap_determinant" and passes(kernel, D * 4 * N * N) < 1.3


def test_a_routine_that_borrows_from_slogdet_gets_its_kernel():
    page = run_examples("docs/how-to/custom-rules.md", "Pfaffians and determinants")

    def fn(x):
        a = blocks.matrices(x, 4, N)
        return page["as_a_power_of_det"](jax.vmap(page["slog_pfaffian"]), a - a.mT, 1 / 2)[1]

    assert "sparselap_determinant" in map(repr, kernels_in(fused(fn), point(D)))


def test_a_complex_determinant_reads_its_real_orbitals_once():
    """Neither their complex form nor their product with the envelope and the phase is stored."""
    (kernel,) = kernels_in(fused(lambda x: blocks.log_det(blocks.waves(x, N))), point(N, 3))
    assert repr(kernel) == "sparselap_determinant" and passes(kernel, 3 * N * 2 * N * N) < 2.7


def test_dots_that_read_one_jacobian_are_joined():
    def fn(h):
        q, k, v = (dense(h, F, seed) for seed in range(3))
        return blocks.ATTENTION["plain"](q, k, v, 2)

    def run(jacobian):
        return fused(fn)(sparselap.Triple(jacobian[0], jacobian, jacobian[1]))

    made = [e.outvars[0].aval.shape for e in equations(jax.make_jaxpr(run)(point(D, N, F)))]
    (kernel,) = kernels_in(run, point(D, N, F))
    assert (D, N, 3 * F) in made
    assert [x.size for x in kernel.source.inputs if x.size >= D * N * F] == [3 * D * N * F]


def test_equal_layers_share_their_kernels():
    def count(layers):
        fn, params, walkers = models.psiformer(4, 1, width=16, layers=layers, dets=2)
        return len(
            {kernel.source for kernel in kernels_in(fused(fn, argnums=1), params, walkers[0])}
        )

    assert count(4) == count(2)


@pytest.mark.parametrize(
    ("precision", "precise"),
    [
        ("default", False),
        ("high", False),
        ("highest", True),
        ("float32", True),
        ("F32_F32_F32", True),
    ],
)
def test_a_kernel_follows_its_dots_precision(precision, precise):
    with jax.default_matmul_precision(precision):
        found = {
            (repr(kernel), kernel.source.precise) for kernel in kernels_in(fused(block), point(5))
        }
    assert {("sparselap_attention", precise), ("sparselap_rows", precise)} <= found
    assert ("sparselap_determinant", True) in found and ("sparselap_rows", not precise) not in found


def test_nvidias_switch_forbids_tf32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert {kernel.source.precise for kernel in kernels_in(fused(block), point(5))} == {True}


def test_kernels_are_off_by_default():
    assert not kernels_in(sparselap.forward_laplacian(block), point(5))


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(
        ImportError, match=r'test_regions.py:\d+.*pip install "sparselap\[kernels\]"'
    ):
        sparselap.laplacian(block, kernels=True)
    with pytest.raises(TypeError, match="True or False"):
        sparselap.laplacian(block, kernels="yes")


def model(x):
    h = mixed(x, 4, 6)
    h = jnp.tanh(h @ matrix(6, 6))
    logits = h @ h.T
    h = jax.nn.softmax(logits) @ h
    a = h @ matrix(6, 4)
    return jnp.linalg.slogdet(a)[1]


def verdicts(fn, x):
    report = sparselap.explain(fn, x, kernels=True)
    assert all(
        (row.kernel or row.reason) in " ".join(str(report).split()) for row in report.fusions
    )
    own = (row for row in report.fusions if row.file == __file__)
    return {row.source: row.kernel or row.reason for row in own}


def test_explain_names_the_fused_lines():
    assert verdicts(model, point(5)) == {
        "h = jnp.tanh(h @ matrix(6, 6))": "rows",
        "logits = h @ h.T": "attention",
        "h = jax.nn.softmax(logits) @ h": "attention",
        "a = h @ matrix(6, 4)": "nothing follows this dot, so XLA's own is as fast",
        "return jnp.linalg.slogdet(a)[1]": "determinant",
    }
    assert sparselap.explain(model, point(5)).fusions is None


def test_explain_gives_costs_and_kernels_the_same_lines_and_one_total():
    fn, params, walkers = models.psiformer(12, 1, width=32, layers=2, dets=2)
    with jax.default_matmul_precision("highest"):
        report = sparselap.explain(fn, params, walkers[0], argnums=1, kernels=True)
    assert {x[:2] for x in report.fusions} <= {x[:2] for x in report.rows}
    assert all(0 <= x.fused_flops <= x.flops and x.unfused for x in report.rows)
    share = sum(x.fused_flops for x in report.rows) / sum(x.flops for x in report.rows)
    assert 0.8 < share < 0.99 and f"Kernels take {share:.0%} of the FLOPs" in str(report)
    shares = re.findall(r"([\d.]+)%  (?:fused|plain JAX)", str(report))
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.5)
    assert "plain JAX: its Jacobian is sparse" in str(report)


def test_other_types_run_as_plain_jax():
    def spun(x):
        return model(x * (1 + 0.1j))

    assert set(verdicts(spun, point(5)).values()) == {
        "its kernel takes float32, not complex64",
        "determinant",
    }
    blocks.assert_near(jax.jit(fused(spun))(point(5)), blocks.exact(spun, point(5)), 1e-3)
    with compat.x64(True):
        x = np.float64(point(5))
        assert set(verdicts(model, x).values()) == {"its kernel takes float32, not float64"}
        blocks.assert_near(jax.jit(fused(model))(x), blocks.exact(model, x), 1e-9)


def test_a_shape_that_does_not_fit_runs_as_plain_jax():
    def fn(x):
        return jnp.linalg.slogdet(mixed(x, 130, 130))[1]

    reasons = {row.reason for row in sparselap.explain(fn, point(2), kernels=True).fusions}
    assert "a matrix has more than 128 rows" in reasons


def test_local_attention_keeps_its_sparse_rules():
    def fn(x):
        h = blocks.local(x, 4).reshape(12, 2, 4)
        return jax.nn.softmax(h @ h.mT) @ h

    assert list(verdicts(fn, point(24, 2)).values()) == ["its Jacobian stays sparse"]
    blocks.assert_near(jax.jit(fused(fn))(point(24, 2)), blocks.exact(fn, point(24, 2)))
