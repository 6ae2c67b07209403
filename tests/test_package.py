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
LAYERS = ["sparsity", "interpreter", "custom_hessian", "kernels", "fusion"]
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
        assert max(map(layer, used), default=0) <= layer(path.relative_to(PACKAGE).parts[0]), path


def test_terms_are_private_to_sparsity():
    for path in SOURCES:
        if "sparsity" not in path.relative_to(PACKAGE).parts:
            assert not re.search(
                r"\._terms|\._annex|sparselap\.sparsity\.\w+ import", path.read_text("utf-8")
            ), path


def test_masks_need_only_numpy():
    assert not [name for name in imports(PACKAGE / "sparsity" / "masks.py") if "jax" in name]


def test_no_private_jax():
    assert not [name for path in SOURCES for name in imports(path) if re.match(r"jax.*\._", name)]
    assert not [path for path in SOURCES if re.search(r"\b_src\b", path.read_text("utf-8"))]


def test_one_file_uses_jaxlib():
    users = [path.name for path in SOURCES if any("jaxlib" in name for name in imports(path))]
    assert users == ["launch.py"]


def test_only_compat_asks_what_this_jax_has():
    asking = re.compile(r"(has|get)attr\((jax|jnp|lax|core)\b|jax\.__version")
    assert [path.name for path in SOURCES if asking.search(path.read_text("utf-8"))] == [
        "compat.py"
    ]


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
