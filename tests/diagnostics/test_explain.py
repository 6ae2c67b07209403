import io
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich
from jax import lax

import sparselap
from benchmarks import models
from sparselap import explain
from tests.diagnostics.rules import cube_rule
from tests.oracle import dot_flops, normal

pytestmark = pytest.mark.core
X, W = normal(12, 5), normal(5, 7)
cube = cube_rule()


def after_rows(step):
    def model(x, index):
        h = jnp.tanh(x @ W)
        return jnp.sin(step(h, index))

    return model


def ends(f, *args, **options):
    return [row for row in explain(f, *args, **options).rows if row.reason]


def diffuse(h, _):
    return jnp.tanh(h + jnp.roll(h, 1, 0)), None


# The step, its reason, words of its remedy, and the step once that remedy is followed.
ENDS = {
    "sum": (lambda h, _: h.sum(0), "truly dense", "No option", None),
    "attention": (lambda h, _: jax.nn.softmax(h @ h.T), "truly dense", "No option", None),
    "update": (
        lambda h, index: h.at[index].set(h[-3:]),
        "run-time index",
        "NumPy array",
        lambda h, _: h.at[np.arange(3)].set(h[-3:]),
    ),
    "cumsum": (lambda h, _: jnp.cumsum(h, 0), "no sparse rule", "slices", None),
    "custom rule": (
        lambda h, _: cube(h),
        "no sparse rule",
        "vmap",
        lambda h, _: jax.vmap(cube)(h),
    ),
    "loop": (
        lambda h, _: lax.scan(diffuse, h, length=5)[0],
        "no sparse rule",
        "Unroll",
        lambda h, _: diffuse(diffuse(h, None)[0], None)[0],
    ),
}


@pytest.mark.parametrize("name", ENDS)
def test_names_the_line_the_reason_and_a_remedy_that_works(name):
    step, reason, words, mended = ENDS[name]
    (row,) = ends(after_rows(step), X, jnp.arange(3), argnums=0)
    assert (row.file, row.line) == (__file__, step.__code__.co_firstlineno)
    assert row.reason == reason and words in row.remedy and row.width == X.size
    assert not mended or not ends(after_rows(mended), X, jnp.arange(3), argnums=0)


@pytest.mark.parametrize("threshold", [4, 0.05])
def test_over_the_threshold_says_which_one_would_do(threshold):
    model = partial(after_rows(lambda h, _: h), index=None)
    (row,) = ends(model, X, sparsity_threshold=threshold)
    assert (row.reason, row.source) == ("over the threshold", "h = jnp.tanh(x @ W)")
    assert row.remedy.endswith("raise it to 5.") and not ends(model, X, sparsity_threshold=5)


def test_the_threshold_to_raise_is_that_of_one_term():
    (row,) = ends(lambda x: x @ x.T, X, sparsity_threshold=4)
    assert "1 to 10" in row.detail and row.remedy.endswith("raise it to 5.")


def test_says_when_auto_chose_the_dense_form():
    fn, params, walkers = models.stencil(12, 1, steps=6)
    (row,) = ends(fn, params, walkers[0], argnums=1)
    assert row.reason == "over the threshold" and '"auto" expects' in row.remedy


def test_a_dense_result_of_a_run_time_index_is_not_called_truly_dense():
    def model(x, index):
        summed = jax.ops.segment_sum(x, index, 3)
        return jnp.linalg.norm(summed, axis=1)

    scatter, norm = ends(model, X, jnp.arange(12) % 3, argnums=0)
    assert scatter.reason == norm.reason == "run-time index"
    assert f"probably because of test_explain.py:{scatter.line}" in norm.detail


def test_later_ends_are_reported_after_a_widening():
    def model(x):
        h = jnp.cumsum(x, 0)
        return h[:, :2] * h[:, 2:4]

    found = [row.reason for row in ends(model, X, sparsity_threshold=12)]
    assert found == ["no sparse rule", "over the threshold"]


@pytest.mark.parametrize("threshold", ["auto", 12, 1.0])
def test_no_threshold_is_promised_to_help_a_scan_over_rows(threshold):
    def model(x):
        return lax.scan(lambda total, row: (total + jnp.sin(row), None), jnp.zeros(5), x)[0]

    (row,) = ends(model, X, sparsity_threshold=threshold)
    assert row.reason == "no sparse rule" and "vmap" in row.remedy


def test_inputs_that_are_dense_from_the_start():
    assert "turns sparsity off" in ends(jnp.sin, X, sparsity_threshold=0)[0].remedy
    assert "Triple" in ends(jnp.sin, sparselap.Triple(X, np.stack([X, X]), X))[0].remedy
    assert not ends(jnp.sin, 1.0)


def test_a_custom_rule_goes_by_its_name():
    assert "in cube" in ends(lambda x: cube(x), X)[0].detail


def test_sees_into_jit_loops_and_branches():
    @jax.jit
    def inner(h):
        return h * h.sum()

    def model(x):
        return lax.cond(x[0, 0] > 0, lambda: lax.fori_loop(0, 2, lambda _, h: inner(h), x), x.copy)

    (row,) = ends(model, X)
    assert (row.source, row.reason) == ("return h * h.sum()", "truly dense")


def test_rows_give_width_bytes_and_flops():
    def model(x):
        h = jnp.tanh(x @ W)
        return h @ normal(7, 100)

    report = explain(model, jax.ShapeDtypeStruct(X.shape, X.dtype))
    last = report.rows[-1]
    assert (report.inputs, last.function.endswith("model"), last.width) == (60, True, 5)
    assert last.bytes == 5 * 12 * 100 * 8
    # Dots for the value, five slots and the Laplacian, after the slots are scaled by tanh′.
    assert last.flops == (1 + 5 + 1) * 2 * 12 * 7 * 100 + 5 * 12 * 7


def test_flops_count_each_step_of_a_scan():
    def flops(length):
        def model(x):
            return lax.scan(lambda h, _: (jnp.tanh(h @ W @ W.T), None), x, length=length)[0]

        return sum(row.flops for row in explain(model, X).rows)

    assert flops(30) == pytest.approx(3 * flops(10), rel=0.02)


def test_a_psiformer_fits_one_screen_and_is_never_run(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    fn, params, walkers = models.psiformer(100, 1, layers=2)
    shapes = jax.eval_shape(lambda: (params, walkers[0]))
    report = explain(fn, *shapes, argnums=1)
    lines = str(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    first = next(row for row in report.rows if row.reason)
    assert "softmax" in first.source and f":{first.line}  truly dense: width 6 to 300" in str(
        report
    )
    dots = dot_flops(partial(fn, params), walkers[0])
    assert dots <= sum(row.flops for row in report.rows) <= 1.1 * dots


def test_brackets_and_html_print_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    path = tmp_path / "[red]<b>:1 (x)$_.py"
    path.write_text("def f(x):\n    return x[[0, 1][1]] * x.sum()  # [/x] <i>\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    scope["f"].__name__ = r"[/bold]<script>$\no$"
    report, stream = explain(scope["f"], jnp.ones(3)), io.StringIO()
    rich.print(report, file=stream)
    for text in (str(report), stream.getvalue()):
        assert all(
            part in text for part in ("[red]<b>:1 (x)$_.py:2", "[/bold]<script>", "[/x] <i>")
        )
    assert "&lt;script&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    report.plot().savefig(io.BytesIO())


def test_plot_follows_the_width_and_marks_the_end():
    figure = explain(lambda x: jnp.tanh(x @ W).sum(), X).plot()
    assert figure.axes[0].patches[0].get_data().values.tolist() == [5, 5, 60]
    assert "truly dense" in figure.legends[0].texts[-1].get_text()


def test_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"test_explain.py.*pip install matplotlib"):
        explain(jnp.sin, X).plot()


def test_a_function_without_derivatives():
    assert "No operation has derivatives" in str(explain(lambda x: x > 0, X))


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"test_explain.py.*`threshold`.*sparsity_threshold"):
        explain(jnp.sin, X, threshold=3)


def linear(h, width):
    return jnp.dot(h, np.ones((h.shape[1], width)))


def test_a_shared_helpers_work_is_booked_to_its_callers():
    def model(x):
        small = jnp.sin(linear(x, 10))
        return linear(small, 1000)

    rows = explain(model, X).rows
    assert [row.function for row in rows if row.function == "linear"] == []
    assert max(rows, key=lambda row: row.flops).source == "return linear(small, 1000)"


def test_a_function_that_is_already_transformed_is_named():
    def model(x):
        return jnp.sin(x).sum()

    inner = jax.jit(sparselap.laplacian(model))
    assert "already calls a sparselap transform" in " ".join(
        str(explain(lambda x: inner(x), X)).split()
    )
    assert "already" not in str(explain(model, X))


def test_options_are_honoured_or_refused():
    with pytest.raises(ValueError, match="not the name of an enclosing axis"):
        explain(jnp.sin, X, axis_name="devices")


@jax.jit
@jax.custom_jvp
def running(h):
    return jnp.cumsum(h, 0)


running.__wrapped__.defjvp(lambda xs, ts: (running(*xs), jnp.cumsum(ts[0], 0)))


def test_the_line_inside_a_jitted_custom_rule_is_named():
    rows = explain(lambda x: running(jnp.sin(x)), X).rows
    assert ["jnp.cumsum(" in row.source for row in rows if row.reason] == [True]
