import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import Triple, forward_laplacian, kinetic_energy, laplacian, value_grad_and_laplacian

pytestmark = pytest.mark.core
X = np.ones((3, 3))
SEED = Triple(X, np.ones((2, 3, 3)), X)

BAD_CALLS = [
    (
        lambda: laplacian(jnp.sin)(jnp.arange(3)),
        TypeError,
        r"argument 0 has dtype int.*astype\(float\)",
    ),
    (lambda: laplacian(jnp.sin)({"spin": True}), TypeError, r"argument 0\['spin'\] has dtype bool"),
    (lambda: laplacian(jnp.sin)(1j), TypeError, "is complex.*real and imaginary parts"),
    (lambda: forward_laplacian(jnp.add)(X, "up"), TypeError, "argument 1 is a str.*argnums"),
    (lambda: laplacian(X), TypeError, "expected a function"),
    (lambda: laplacian(jnp.add)(X, X), TypeError, "2 positional arguments and no `argnums`"),
    (lambda: kinetic_energy(jnp.add)(X, X), TypeError, "2 positional arguments and no `argnums`"),
    (lambda: value_grad_and_laplacian(jnp.add)(X, X), TypeError, "no `argnums`"),
    (lambda: laplacian(jnp.sin)(x=X), TypeError, "nothing to differentiate.*by position"),
    (lambda: laplacian(jnp.sin, argnums=1)(X), TypeError, "argnums=1.*1 positional"),
    (lambda: laplacian(jnp.sin, argnums="x")(X), TypeError, "an int or a tuple"),
    (lambda: laplacian(jnp.add, argnums=(1, -1))(X, X), ValueError, "twice"),
    (lambda: laplacian(jnp.sin, has_aux=True)(X[:2]), TypeError, r"a pair \(output, aux\)"),
    (lambda: value_grad_and_laplacian(jnp.sin)(X), TypeError, r"shape \(3, 3\).*forward_laplacian"),
    (lambda: value_grad_and_laplacian(lambda x: [x, x])(1.0), TypeError, "pytree.*has_aux"),
    (lambda: kinetic_energy(jnp.sum, np.ones(3))(X), ValueError, r"`masses\[:, None\]`"),
    (lambda: kinetic_energy(jnp.sum, [1, 2, 3])(X), ValueError, r"`masses\[:, None\]`"),
    (
        lambda: kinetic_energy(jnp.sum, np.ones(3))(X.ravel()),
        ValueError,
        "does not broadcast.*repeat",
    ),
    (lambda: kinetic_energy(jnp.sum, 0.0), ValueError, "must be positive"),
    (lambda: kinetic_energy(lambda x: {"log": x})(X), TypeError, r"\(sign or phase, log"),
    (lambda: kinetic_energy(lambda x: (x[0], x))(X), TypeError, "a sign of shape"),
    (lambda: forward_laplacian(jnp.sin, weights=X[0])(X), ValueError, r"`weights\[:, None\]`"),
    (lambda: forward_laplacian(jnp.sin, weights=X[:2])(X), ValueError, "does not broadcast"),
    (lambda: forward_laplacian(jnp.sin, weights=1j)(X), TypeError, "a real scalar or array"),
    (lambda: forward_laplacian(jnp.add, weights=(1, 2, 3))(X, X), ValueError, "has the structure"),
    (lambda: forward_laplacian(jnp.sin, weights=2)(SEED), TypeError, "needs plain inputs"),
    (lambda: value_grad_and_laplacian(jnp.sum)(SEED), TypeError, "needs plain inputs"),
    (lambda: laplacian(jnp.sin)(Triple(X, X, X)), ValueError, r"must be \(k, \*x.shape\)"),
    (lambda: laplacian(jnp.add)(SEED, Triple(X, X[None], X)), ValueError, "same k"),
    (lambda: laplacian(jnp.sin)(Triple(1, np.ones(1), 0.0)), TypeError, r"astype\(float\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_error_names_the_line_the_cause_and_the_remedy(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert f"test_arguments.py:{call.__code__.co_firstlineno}:" in str(caught.value)


@pytest.mark.parametrize("threshold", [-1, 1.5, 6.0, "dense", None, True, float("nan"), [4]])
@pytest.mark.parametrize(
    "transform", [forward_laplacian, laplacian, value_grad_and_laplacian, kinetic_energy]
)
def test_bad_threshold_lists_the_valid_forms(transform, threshold):
    with pytest.raises(ValueError, match=r'"auto", a count.*a share.*or 0'):
        transform(jnp.sin, sparsity_threshold=threshold)


@pytest.mark.parametrize("threshold", [0, 0.0, 1, 1.0, 1000, np.int64(2), np.float32(0.5)])
def test_valid_thresholds(threshold):
    assert laplacian(lambda x: (x**2).sum(), threshold)(X) == 18
