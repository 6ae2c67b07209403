"""Conformance cases: small functions of float arrays, named `group/name`.

Most cases apply a nonlinearity before the operation under test, so that its input has a
Laplacian, and another after it, so that a wrong sparsity pattern shows up in the numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.numpy import cos, exp, linalg, sin, tanh
from jax.scipy import linalg as scipy_linalg
from jax.scipy import special


class Case(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]


def case(fn: Callable[..., Any], *args: Any) -> Case:
    return Case(fn, args)


def named(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A user's jitted function whose name happens to be `name`."""
    fn.__name__ = fn.__qualname__ = name
    return jax.jit(fn)


def with_jvp(fn: Callable[..., Any], tangent: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the forward rule `tangent(*primals, *tangents)`."""
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda xs, ts: (wrapped(*xs), tangent(*xs, *ts)))
    return wrapped


def with_vjp(fn: Callable[..., Any], cotangents: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the backward rule `cotangents(*primals, output cotangent)`."""
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *xs: (wrapped(*xs), xs), lambda xs, g: cotangents(*xs, g))
    return wrapped


normal = np.random.default_rng(1).standard_normal
X, V, M, B = normal((4, 3)), normal(6), normal((4, 4)), normal((2, 3, 3))  # inputs
W3, W4, W6 = normal((3, 3)) / 2, normal((3, 4)) / 2, normal((6, 6)) / 2  # constants
KERNEL = normal((2, 3, 2))
ZEROS = np.array([0.0, 0.7, 0.0, -1.3])
I, J = np.triu_indices(4, 1)  # noqa: E741
EYE = np.eye(4)


def rows(x):
    """(n, 3) -> (n, 4); each row depends on one input row."""
    return tanh(x @ W4 + 0.3)


def ragged(v):
    """(6,) -> (6,); the entries depend on 1, 2, 0, 3, 6 and 1 inputs."""
    return jnp.stack([sin(v[4]), v[0] * v[5], 0.4, cos(v[1:4].sum()), tanh(v @ W6[0]), v[2] ** 2])


def pairs(x):
    return x[:, None] - x[None]


def spd(x):
    return rows(x) @ rows(x).T + EYE


def layer_norm(h):
    return (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def safe_norm(d):
    s = (d * d).sum(-1)
    return jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1.0)), 0.0)


def pfaffian(a):
    """Eliminates one 2x2 block per step, without pivoting."""

    def step(a, k):
        u, w = a[k], a[k + 1]
        return a - (jnp.outer(u, w) - jnp.outer(w, u)) / u[k + 1], u[k + 1]

    return lax.scan(step, a, jnp.arange(0, len(a), 2))[1].prod()


CASES: dict[str, Case] = {
    # core
    "core/unary_chain": case(lambda x: jnp.log1p(exp(sin(x))) * jnp.arctan(x) / jnp.cosh(x), X),
    "core/pow_both_vary": case(lambda v: (1.5 + sin(v)) ** ragged(v) + 2.0**v, V),
    "core/atan2": case(lambda x: jnp.arctan2(sin(x[:, :1]), x[::-1] * x), X),
    "core/special": case(lambda v: special.erf(ragged(v)) * special.gammaln(1 + v * v), V),
    "core/activations": case(
        lambda x: nn.gelu(rows(x)) * nn.silu(x[:, :1]) + nn.softplus(x[0, 0]), X
    ),
    "core/where_mixed_patterns": case(lambda v: sin(jnp.where(v > 0, ragged(v), v[::-1] ** 2)), V),
    "core/clip_varying_bounds": case(lambda v: exp(jnp.clip(sin(v), -(v[0] ** 2), v[1] ** 2)), V),
    "core/abs_maximum": case(lambda v: jnp.maximum(jnp.abs(ragged(v)), cos(v)) ** 3, V),
    "core/broadcast_outer": case(lambda v: sin(ragged(v)[:, None] * v[None, :3] + v[5]), V),
    "core/reshape_transpose": case(
        lambda x: sin(rows(x).T.reshape(2, 8) * rows(x).reshape(2, 8)), X
    ),
    "core/concat_sparse_dense_const": case(
        lambda v: sin(jnp.concatenate([v**2, tanh(W6 @ v)[:2], jnp.ones(4)]).reshape(4, 3).sum(0)),
        V,
    ),
    "core/pad_interior_negative": case(
        lambda x: cos(lax.pad(sin(x), x[0, 0] ** 2, [(1, -1, 1), (-1, 2, 0)])), X
    ),
    "core/flip_roll_tile": case(
        lambda v: sin(jnp.tile(jnp.flip(v), 2) * jnp.roll(jnp.repeat(v, 2), 3)), V
    ),
    "core/split_strided": case(lambda x: sin(jnp.split(rows(x), [1, 3])[1] * x[::-2, 1:2]), X),
    "core/sum_across_sparse_axis": case(lambda x: tanh(rows(x).sum(0)) * rows(x), X),
    "core/sum_overlapping_patterns": case(lambda x: sin(exp(-(pairs(x) ** 2)).sum(1)), X),
    "core/prod": case(lambda x: (sin(rows(x).prod(0)), ragged(x[:2].ravel()).prod()), X),
    "core/max_min": case(lambda x: rows(x).max(0) * rows(x).min(1), X),
    "core/var_std": case(lambda x: rows(x).var(0) * rows(x).std(1, ddof=1), X),
    "core/gram": case(lambda x: sin(x @ x.T), X),
    "core/einsum_batched": case(lambda b: sin(jnp.einsum("bij,bkj->kbi", sin(b), b[::-1] ** 2)), B),
    "core/kernel_times_input": case(lambda x: sin(exp(-(rows(x) @ rows(x).T)) @ x), X),
    "core/triu_jastrow": case(
        lambda x: exp(-(1 / (1 + linalg.norm(x[I] - x[J], axis=-1))).sum()), X
    ),
    "core/gather_uneven": case(
        lambda v: sin(ragged(v)[np.array([[0, 0], [1, 3], [2, 4]])].sum(1)), V
    ),
    "core/softmax_both_axes": case(lambda x: nn.softmax(rows(x), 0) * nn.softmax(rows(x), 1), X),
    "core/logsumexp_signed": case(lambda v: nn.logsumexp(ragged(v), b=v, return_sign=True), V),
    "core/layer_norm": case(lambda x: tanh(layer_norm(rows(x))), X),
    "core/attention": case(lambda x: tanh(nn.softmax(sin(x) @ (x @ W3).T) @ rows(x)), X),
    "core/slogdet_row_sparse": case(lambda x: linalg.slogdet(rows(x)), X),
    "core/slogdet_column_sparse": case(lambda x: sin(linalg.slogdet(rows(x).T + EYE)[1]), X),
    "core/slogdet_batched": case(lambda b: linalg.slogdet(sin(b @ W3))[1].prod(), B),
    "core/slogdet_1x1": case(lambda v: linalg.slogdet(ragged(v).reshape(6, 1, 1)), V),
    "core/slogdet_rows_share_inputs": case(lambda x: linalg.slogdet(rows(x * x[0]) + EYE)[1], X),
    # indexing
    "indexing/gather_negative_duplicate": case(
        lambda v: sin(ragged(v)[np.array([-1, 5, 1, -5])] * v[:4]), V
    ),
    "indexing/gather_out_of_range_clip": case(
        lambda v: sin(jnp.take(ragged(v), np.array([9, 1, 6]), mode="clip") * v[2]), V
    ),
    "indexing/gather_out_of_range_fill": case(
        lambda v: sin(sin(v).at[np.array([1, 8, 3])].get(mode="fill", fill_value=2.0) * v[:3]), V
    ),
    "indexing/scatter_add_duplicates": case(
        lambda v: sin((v**2).at[np.array([0, 0, 3, 0])].add(ragged(v)[:4])), V
    ),
    "indexing/scatter_set_rows": case(
        lambda x: sin(jnp.ones((3, 4)).at[1].set(linalg.norm(x, axis=1)) * x.T), X
    ),
    "indexing/scatter_set_out_of_range": case(
        lambda v: sin(ragged(v).at[np.array([-2, 7, 0])].set(cos(v[:3]), mode="drop") * v), V
    ),
    "indexing/scatter_mul": case(
        lambda v: sin(ragged(v).at[np.array([4, 1])].multiply(v[:2] ** 2, unique_indices=True)), V
    ),
    "indexing/scatter_max": case(lambda v: exp(sin(v).at[np.array([1, 1, 3])].max(cos(v[3:]))), V),
    "indexing/segment_sum": case(
        lambda x: sin(jax.ops.segment_sum(rows(x), np.array([2, 0, 2, 2]), 4)), X
    ),
    "indexing/argsort_rows": case(lambda x: sin(rows(x)[jnp.argsort(x[:, 2])] * x[:, :1]), X),
    "indexing/top_k": case(
        lambda x: (lambda top, i: sin(top * x[i, 0]))(*lax.top_k(rows(x), 2)), X
    ),
    "indexing/argmax_scatter": case(lambda v: sin(ragged(v).at[jnp.argmax(v)].add(v[0] * v[1])), V),
    "indexing/dynamic_slice_traced": case(
        lambda v: sin(lax.dynamic_slice(ragged(v), (jnp.argmin(v),), (4,)) * v[:4]), V
    ),
    "indexing/dynamic_update_slice": case(
        lambda x: sin(lax.dynamic_update_slice(rows(x), x[:2] ** 2, (1, 1))), X
    ),
    "indexing/sort": case(lambda x: sin(jnp.sort(rows(x), axis=0) * x[:, :1]), X),
    "indexing/cumsum": case(lambda v: sin(jnp.cumsum(ragged(v))), V),
    "indexing/cumprod": case(lambda x: jnp.cumprod(rows(x), axis=0), X),
    "indexing/cumlogsumexp": case(lambda v: lax.cumlogsumexp(ragged(v), reverse=True), V),
    # control
    "control/jit_nested": case(
        lambda v: jax.jit(lambda a: jax.jit(lambda b: sin(a * b))(ragged(v)))(v), V
    ),
    "control/scan_pattern_grows": case(
        lambda x: lax.scan(lambda c, r: (tanh(c + r), c * r), jnp.ones(3), x), X
    ),
    "control/scan_closure_reverse": case(
        lambda v: lax.scan(
            lambda c, w: (sin(jnp.roll(c, 1) * w + v[0]), c[0]), v, W6, reverse=True
        ),
        V,
    ),
    "control/fori_indexing": case(
        lambda v: lax.fori_loop(1, 5, lambda i, a: a.at[i].add(sin(a[i - 1])), v), V
    ),
    "control/while_data_dependent": case(
        lambda v: lax.while_loop(
            lambda a: a.sum() < 40, lambda a: 1.5 * a + cos(a[::-1]) ** 2, v**2
        ),
        V,
    ),
    "control/cond_different_patterns": case(
        lambda v: sin(lax.cond(v[0] > 0, ragged, cos, v) * v), V
    ),
    "control/switch_constant_branch": case(
        lambda v: sin(v * lax.switch(jnp.argmax(v[:3]), [jnp.ones_like, ragged, sin], v)), V
    ),
    "control/map": case(lambda x: sin(lax.map(lambda r: rows(r) * x[0, 1], x)), X),
    "control/checkpoint": case(lambda x: sin(jax.checkpoint(lambda y: rows(y).sum(0))(x)), X),
    "control/vmap_inside": case(
        lambda x: jax.vmap(lambda a: jax.vmap(lambda b: sin(a @ b))(x))(sin(x)), X
    ),
    "control/custom_jvp_two_outputs": case(
        lambda v: with_jvp(
            lambda a, b: (a * b, exp(a)), lambda a, b, s, t: (s * b + a * t, exp(a) * s)
        )(ragged(v), v),
        V,
    ),
    "control/custom_jvp_rule_differs": case(
        lambda v: sin(with_jvp(tanh, lambda a, t: cos(a) * t)(ragged(v))), V
    ),
    "control/custom_vjp": case(
        lambda v: exp(with_vjp(sin, lambda a, g: (g * cos(a),))(ragged(v))), V
    ),
    "control/stop_gradient": case(lambda v: sin(v * lax.stop_gradient(ragged(v))), V),
    "control/grad_inside": case(
        lambda x: sin(jax.grad(lambda y: (rows(y)[1:] * y[:-1, :1]).sum())(x)), X
    ),
    "control/user_jit_named_silu": case(
        lambda v: named("silu", lambda a: a * nn.sigmoid(2 * a))(sin(v)), V
    ),
    "control/user_jit_named_slogdet": case(
        lambda m: named("slogdet", lambda a: linalg.slogdet(a + 2 * EYE))(sin(m)), M
    ),
    "control/user_jit_named_softmax": case(
        lambda x: named("softmax", lambda a: nn.softmax(3 * a, 0))(rows(x)), X
    ),
    # linalg
    "linalg/det": case(lambda x: (linalg.det(rows(x)), linalg.det(sin(x[:3]))), X),
    "linalg/det_at_identity": case(lambda m: linalg.det(EYE + sin(m) + m @ m), np.zeros((4, 4))),
    "linalg/inv": case(lambda x: sin(linalg.inv(rows(x) + 2 * EYE)), X),
    "linalg/solve": case(lambda x: sin(linalg.solve(rows(x) + 2 * EYE, x[:, 0] ** 2)), X),
    "linalg/cholesky": case(lambda x: linalg.cholesky(spd(x)), X),
    "linalg/eigh": case(lambda x: (lambda w, u: (w, u**2))(*linalg.eigh(spd(x))), X),
    "linalg/svd_values": case(lambda x: linalg.svd(sin(x), compute_uv=False), X),
    "linalg/qr": case(lambda x: linalg.qr(sin(x)), X),
    "linalg/expm": case(lambda v: scipy_linalg.expm(sin(v[:4]).reshape(2, 2)), V),
    "linalg/triangular_solve": case(
        lambda x: scipy_linalg.solve_triangular(rows(x) + 2 * EYE, x, lower=True), X
    ),
    "linalg/norms": case(
        lambda x: linalg.norm(rows(x)) * linalg.norm(x, 3, axis=0) / linalg.norm(x, 1), X
    ),
    "linalg/fft": case(lambda v: jnp.fft.irfft(jnp.fft.rfft(ragged(v)) ** 2), V),
    "linalg/conv": case(lambda x: tanh(lax.conv(sin(x).T[None], KERNEL, (1,), "SAME")), X),
    "linalg/pfaffian_scan": case(lambda x: pfaffian(rows(x) - rows(x).T), X),
    # complex
    "complex/plane_waves": case(lambda x: exp(1j * x @ W4).sum(0) ** 2, X),
    "complex/slogdet_with_sign": case(
        lambda x: linalg.slogdet(exp(1j * x @ W4) * (1.5 + rows(x))), X
    ),
    "complex/log_psi": case(
        lambda x: (lambda s, a: jnp.log(s) + a)(*linalg.slogdet(exp(1j * x @ W4))), X
    ),
    "complex/conj_product": case(
        lambda v: (lambda z: sin(z * z[::-1].conj()))(ragged(v) + 1j * v), V
    ),
    "complex/real_imag": case(
        lambda v: (lambda z: z.real * sin(z.imag))(exp(lax.complex(v, ragged(v)))), V
    ),
    "complex/abs_angle": case(
        lambda v: (lambda z: (jnp.abs(z), jnp.angle(z)))(ragged(v) + 1j * cos(v)), V
    ),
    "complex/matmul": case(lambda x: (lambda z: tanh(z @ z.conj().T / 4))(exp(1j * x) + x), X),
    "complex/real_times_complex_weights": case(
        lambda x: jnp.log(jnp.cosh(sin(x) @ (W3 + 1j * W3.T))).sum(), X
    ),
    # shapes
    "shapes/scalar_input": case(lambda t: sin(t) * t**2, np.float64(0.7)),
    "shapes/several_arguments": case(
        lambda x, t, v: sin(x * t + v[:3] * v[3:]), X, np.float64(0.7), V
    ),
    "shapes/pytree_in_out": case(
        lambda p: {"b": [sin(p["z"] * p["a"][0][0])], "a": (None, p["a"][1].prod())},
        {"z": V[:2], "a": (V[2:], X[0])},
    ),
    "shapes/integer_and_bool_outputs": case(
        lambda v: (jnp.argmax(v), sin(v), v > 0, (3 * v).astype(int)), V
    ),
    "shapes/constant_output": case(lambda v: (jnp.ones(2), 2.5, sin(v)), V),
    "shapes/first_input_only": case(lambda z: z[0] ** 2, V[:3]),
    "shapes/unused_last_argument": case(lambda v, x: tanh(W6 @ v), V, X),
    "shapes/zero_size_slice": case(
        lambda x: sin(jnp.concatenate([rows(x[:0]), rows(x)]).sum(0)), X
    ),
    "shapes/zero_size_contraction": case(lambda x: cos(x[:, :0] @ sin(x[:0]) + x), X),
    "shapes/size_one_axes": case(
        lambda x: sin(x * x.sum(1, keepdims=True)).squeeze(0), V[:3].reshape(1, 3, 1)
    ),
    "shapes/every_axis_equals_d": case(
        lambda v: sin(v[:, None, None] * v[:, None] + v**2).sum(1), V[:4]
    ),
    "shapes/outputs_alias_inputs": case(lambda a, b: (b, a, b), V[:2], X[0]),
    # numerics
    "numerics/safe_norm_at_zero": case(lambda x: exp(-safe_norm(pairs(x))), X),
    "numerics/masked_softmax": case(
        lambda x: nn.softmax(jnp.where(np.tri(4) > 0, x @ x.T, -jnp.inf)) @ x, X
    ),
    "numerics/softmax_large_logits": case(
        lambda v: nn.softmax(sin(v) + np.array([1, 1, -1, 0, 1, -1]) * 1e3), V
    ),
    "numerics/softplus_sigmoid_large": case(
        lambda v: (nn.softplus(v), nn.sigmoid(v), tanh(v)), np.array([1e3, -1e3, 0.0, 0.5])
    ),
    "numerics/integer_powers_at_zero": case(lambda v: (v**0, v**1, v**2, v**3), ZEROS),
    "numerics/times_zero": case(lambda v: cos(ragged(v) * 0) + v * 0.0, V),
    "numerics/prod_with_zeros": case(lambda v: (v.prod(), v[1:].prod()), ZEROS),
    "numerics/eye_trick_distances": case(
        lambda x: (linalg.norm(pairs(x) + EYE[..., None], axis=-1) * (1 - EYE)).sum(1) ** 2, X
    ),
    "numerics/where_hides_nan": case(lambda v: jnp.where(v > 0, jnp.sqrt(v), v**2) * v[1], ZEROS),
}
