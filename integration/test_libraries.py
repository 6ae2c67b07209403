"""A block of each library's own linear layer, layer norm and attention, on independent rows."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import sparselap
from tests.oracle import assert_agrees, assert_close, largest_array, normal
from tests.snippets import run_examples

WIDTH, HEADS, KEY = 8, 2, jax.random.key(0)


def block(embed, norm, attention, x):
    h = norm(jnp.tanh(embed(x)))
    return jnp.sin(h + attention(h, h, h)).sum()


def in_linen(**options):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            attention = nn.MultiHeadDotProductAttention(HEADS, param_dtype=float, **options)
            return block(nn.Dense(WIDTH), nn.LayerNorm(), attention, x)

    return partial(Model().apply, Model().init(KEY, normal(2, 3)))


class InNNX(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Linear(3, WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)

    def __call__(self, x):
        return block(self.embed, self.norm, self.attention, x)


class InEquinox(eqx.Module):
    embed: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention

    def __init__(self):
        self.embed, self.norm = eqx.nn.Linear(3, WIDTH, key=KEY), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=KEY)

    def __call__(self, x):
        return block(jax.vmap(self.embed), jax.vmap(self.norm), self.attention, x)


def in_haiku():
    @hk.transform
    def model(x):
        attention = hk.MultiHeadAttention(
            HEADS, WIDTH // HEADS, w_init=hk.initializers.Orthogonal()
        )
        return block(hk.Linear(WIDTH), hk.LayerNorm(-1, True, True), attention, x)

    return partial(model.apply, model.init(KEY, normal(2, 3)), None)


def in_jax(**options):
    def attention(*qkv):
        heads = (h.reshape(len(h), HEADS, -1) for h in qkv)
        return jax.nn.dot_product_attention(*heads, **options).reshape(-1, WIDTH)

    return partial(block, lambda x: x @ normal(3, WIDTH), jax.nn.standardize, attention)


MODELS = {
    "linen": in_linen,
    "linen with normalised queries": partial(in_linen, normalize_qk=True),
    "nnx": InNNX,
    "equinox": InEquinox,
    "haiku": in_haiku,
    "jax": in_jax,
    "jax, causal": partial(in_jax, is_causal=True),
}
# These call `jax.nn.dot_product_attention`, whose softmax is in float32 whatever the input's type.
ROUNDED = ("nnx", "jax", "jax, causal")


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_autodiff(name):
    assert_agrees(MODELS[name](), normal(5, 3), rtol=1e-3 if name in ROUNDED else 1e-8)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("threshold", ["auto", 6])
def test_two_step_softmax(name, threshold):
    """Nothing outgrows the dense Jacobian of the output rows; that of the logits is 25 times it."""
    n = 100
    assert largest_array(MODELS[name](), normal(n, 3), threshold=threshold) <= 3 * n * n * WIDTH


@pytest.mark.parametrize(
    ("make", "jit", "grad"),
    [(InNNX, nnx.jit, nnx.grad), (InEquinox, eqx.filter_jit, eqx.filter_grad)],
)
def test_a_module_as_an_argument_under_its_own_transforms(make, jit, grad):
    def ours(model, x):
        return sparselap.laplacian(lambda model, x: model(x), argnums=1)(model, x)

    def plain(model, x):
        return sparselap.LoopLaplacianOperator()(model)(x)[0]

    got, want = (jax.tree.leaves(jit(grad(f))(make(), normal(4, 3))) for f in (ours, plain))
    flat = [jnp.concatenate([leaf.ravel() for leaf in leaves]) for leaves in (got, want)]
    assert_close(*flat, rtol=1e-3 if make is InNNX else 1e-8)


def test_the_docs_example():
    scope = run_examples("docs/how-to/other-packages.md", "Flax, Equinox and Haiku")
    assert "variables" in scope
