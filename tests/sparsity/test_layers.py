"""The folders of `sparselap.sparsity` are layers, and imports go one way."""

import ast
from pathlib import Path

import pytest

from sparselap import sparsity

pytestmark = pytest.mark.core
PACKAGE = Path(sparsity.__file__).parent
LAYERS = ["arrays", "storage", "operations", "uneven"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_lies_in_a_layer():
    tops = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert tops == {"__init__.py", *LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = (
        "sparselap.compat",
        *(f"sparselap.sparsity.{name}." for name in LAYERS[: LAYERS.index(layer) + 1]),
    )
    for path in (PACKAGE / layer).rglob("*.py"):
        ours = [name for name in imports(path) if name.startswith("sparselap")]
        assert all(name.startswith(allowed) for name in ours), path


def test_sparsity_patterns_need_only_numpy():
    assert not [name for name in imports(PACKAGE / "storage" / "patterns.py") if "jax" in name]
