import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import sparselap
from sparselap.frontend.call import RULES
from tests.interpreter.execution.meshes import batches_psum
from tests.oracle import assert_exact_mask, normal
from tests.snippets import ROOT, run_examples

pytestmark = pytest.mark.slow
PACKAGE = Path(sparselap.__file__).parent


def test_readme(capsys):
    run_examples("README.md")
    assert "(24,)" in capsys.readouterr().out


def test_the_links_in_the_readme_lead_somewhere():
    """The site checks its own links, but leaves out most of the README."""
    for target in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text("utf-8")):
        assert (ROOT / target).exists(), target


def test_the_tutorial_prints_what_it_shows(capsys):
    page = "docs/tutorial/local-energies.md"
    report, text = run_examples(page)["report"], (ROOT / page).read_text("utf-8")
    for line in capsys.readouterr().out.splitlines()[:3]:
        assert f"\n{line}\n" in text
    assert [row.width for row in report.rows] == [3, 3, 3, 3, 12]
    assert_shows_where_sparsity_ends(text, report)


@pytest.mark.parametrize(
    "page",
    [
        "custom-rules",
        pytest.param("devices", marks=batches_psum),
        "from-folx",
        "graphs",
        "kernels",
        "memory",
        "pde",
        "sparse-matrices",
    ],
)
def test_examples_pass_their_own_assertions(page):
    assert any(item is sparselap for item in run_examples(f"docs/how-to/{page}.md").values())


def test_the_tuning_page_shows_what_explain_says():
    page = "docs/how-to/tuning.md"
    scope, text = run_examples(page), (ROOT / page).read_text("utf-8")
    assert {row.reason for row in scope["before"].rows} == {None, "no sparse rule"}
    for name in ("before", "after"):
        assert_shows_where_sparsity_ends(text, scope[name])


def assert_shows_where_sparsity_ends(text, report):
    for row in (row for row in report.rows if row.reason):
        assert f"{row.reason}: {row.detail.partition(' in ')[0]}" in text and row.remedy in text


def test_the_rules_in_the_design_are_right(monkeypatch):
    for name in ("square", "cumsum"):
        monkeypatch.setitem(RULES.by_name, name, run_examples("docs/design.md")[name])
    assert_exact_mask(lambda x: jnp.cumsum(jnp.square(jnp.sin(x[1:]).sum(1))), normal(4, 3))
    assert_exact_mask(lambda x: jnp.cumsum(jnp.sin(x), axis=1), normal(4, 3))


@pytest.mark.parametrize("name", sparselap.__all__)
def test_each_public_name_has_an_example(name):
    assert ">>>" in getattr(sparselap, name).__doc__


MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstring_examples(name):
    """An example sees its module's names, and also `jax`, `jnp` and the public ones."""
    public = {"jax": jax, "jnp": jnp} | {x: getattr(sparselap, x) for x in sparselap.__all__}
    module = importlib.import_module(name)
    results = doctest.testmod(module, globs=public | vars(module))
    assert results.attempted and not results.failed
