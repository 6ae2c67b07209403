import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import pytest

import sparselap
from sparselap.frontend.call import RULES
from tests.interpreter.execution.meshes import batches_psum
from tests.oracle import assert_exact_mask, normal
from tests.snippets import ROOT, run_examples

pytestmark = pytest.mark.slow


def test_readme(capsys):
    run_examples("README.md")
    assert "(24,)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [
        "api",
        "custom-rules",
        pytest.param("devices", marks=batches_psum),
        "from-folx",
        "graphs",
        "jaqmc",
        "kernels",
        "memory",
        "pde",
    ],
)
def test_examples_pass_their_own_assertions(page):
    assert any(item is sparselap for item in run_examples(f"docs/{page}.md").values())


def test_the_tuning_page_shows_what_explain_says():
    scope, page = run_examples("docs/tuning.md"), (ROOT / "docs/tuning.md").read_text("utf-8")
    for row in (row for name in ("before", "after") for row in scope[name].rows if row.reason):
        assert f"{row.reason}: {row.detail.partition(' in ')[0]}" in page and row.remedy in page


def test_the_rules_in_the_design_are_right(monkeypatch):
    for name in ("square", "cumsum"):
        monkeypatch.setitem(RULES.by_name, name, run_examples("docs/design.md")[name])
    assert_exact_mask(lambda x: jnp.cumsum(jnp.square(jnp.sin(x[1:]).sum(1))), normal(4, 3))


@pytest.mark.parametrize("name", sorted(set(sparselap.__all__) - {"Triple"}))
def test_docstring(name):
    scope = {"jax": jax, "jnp": jnp, **vars(sparselap)}
    test = doctest.DocTestParser().get_doctest(
        getattr(sparselap, name).__doc__, scope, name, None, 0
    )
    results = doctest.DocTestRunner().run(test)
    assert results.attempted and not results.failed


def test_the_worked_examples_in_sparsity():
    found = pkgutil.walk_packages(sparselap.sparsity.__path__, "sparselap.sparsity.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in found]
    assert sum(x.attempted for x in results) > 15 and not any(x.failed for x in results)
