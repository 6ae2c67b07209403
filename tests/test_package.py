import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import sparselap

pytestmark = pytest.mark.core
PACKAGE = Path(sparselap.__file__).parent
LAYERS = ["compat", "sparsity", "interpreter", "custom_hessian", "kernels"]
KERNEL_LAYERS = ["verdicts", "codegen", "runtime", "regions", "templates", "fusion", "hook"]
SOURCES = sorted(PACKAGE.rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_each_layer_imports_only_those_below_it():
    for path in SOURCES:
        used = [name.split(".")[1] for name in imports(path) if name.startswith("sparselap.")]
        assert max(map(layer, used), default=0) <= layer(
            path.relative_to(PACKAGE).with_suffix("").parts[0]
        ), path


def test_each_layer_of_the_kernels_imports_only_those_below_it():
    for path in set((PACKAGE / "kernels").rglob("*.py")) - {PACKAGE / "kernels" / "__init__.py"}:
        own = path.relative_to(PACKAGE / "kernels").with_suffix("").parts[0]
        used = {x.split(".")[2] for x in imports(path) if x.startswith("sparselap.kernels.")}
        assert used <= set(KERNEL_LAYERS[: KERNEL_LAYERS.index(own) + 1]), path
        assert own == "runtime" or not any(x.startswith("triton") for x in imports(path)), path


def test_the_kernels_are_reached_through_their_hook_and_their_verdicts():
    outside = (path for path in SOURCES if "kernels" not in path.relative_to(PACKAGE).parts)
    names = (name for path in outside for name in imports(path))
    used = {name.split(".")[2] for name in names if name.startswith("sparselap.kernels")}
    assert used == {"hook", "verdicts"}


def test_the_rest_works_without_the_kernels():
    script = """
import sys
sys.modules["sparselap.kernels"] = None  # Importing it now fails.
import jax, jax.numpy as jnp, sparselap

def f(x):
    h = jax.nn.softmax(x @ x.T) @ x
    return jnp.linalg.slogdet(h + jnp.eye(2))[1]

x = jnp.array([[0.1, 0.7], [0.4, -0.2]])
trace = jax.jit(lambda x: jnp.trace(jax.hessian(f)(x).reshape(4, 4)))(x)
assert jnp.allclose(jax.jit(sparselap.laplacian(f))(x), trace, rtol=1e-4)
assert sparselap.explain(f, x).rows
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent).returncode == 0


def test_terms_are_private_to_sparsity():
    for path in SOURCES:
        if "sparsity" not in path.relative_to(PACKAGE).parts:
            assert not re.search(
                r"\._terms|\._uneven|sparselap\.sparsity\.[\w.]+ import",
                path.read_text("utf-8"),
            ), path


def test_importing_changes_no_setting_and_loads_no_display():
    script = """
import logging, sys, jax
before = dict(jax.config.values), list(logging.root.handlers)
import sparselap
assert before == (dict(jax.config.values), logging.root.handlers)
assert not {"rich", "matplotlib", "triton"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent).returncode == 0


@pytest.mark.parametrize("precision", [None, "default"])
def test_a_transform_changes_no_setting(precision):
    with jax.default_matmul_precision(precision):
        before = dict(jax.config.values)
        jax.eval_shape(sparselap.laplacian(lambda x: jax.numpy.linalg.svdvals(x)), jax.numpy.eye(3))
        assert jax.config.values == before


def test_only_linux_needs_triton():
    """Hatchling drops a marker on `sparselap[kernels]`, so it must be on Triton itself."""
    needs = [x for x in importlib.metadata.requires("sparselap") if x.startswith("triton")]
    assert needs and all("sys_platform == 'linux'" in x for x in needs)
