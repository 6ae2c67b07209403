"""The trial that a kernel passes on a GPU. Without one, the interpreter stands in."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import sparselap
from sparselap.diagnostics import candidates
from sparselap.kernels import trial
from sparselap.kernels.build import is_interpreted
from sparselap.kernels.launch import Launch
from tests.kernels import blocks
from tests.kernels.blocks import assert_near, fused, point


def layer(x):
    return jnp.tanh(blocks.dense(blocks.mixed(x, 3, 20), 40))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Records each trial's verdict. `edit` may change a kernel's source."""
    state = SimpleNamespace(verdicts=[], edit=lambda source: source)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    choose, launch, try_out = trial.choose, trial._launch, trial.try_out

    def edited(candidate, tiling, capability):
        source = state.edit(candidate.source)
        if is_interpreted():
            return Launch(source, source.tilings[tiling], candidate.mapped, None)
        return launch(candidate._replace(source=source), tiling, capability)

    def recorded(*args):
        state.verdicts.append(try_out(*args))
        return state.verdicts[-1]

    monkeypatch.setattr(trial, "_launch", edited)
    monkeypatch.setattr(trial, "try_out", recorded)
    if is_interpreted():
        monkeypatch.setattr(trial, "choose", lambda x, _, walkers: choose(x, "cuda", walkers))
        monkeypatch.setattr(trial, "gpu", lambda: jax.devices()[0])
        monkeypatch.setattr(trial, "capability_of", lambda _: 90)
    return state


def clock(monkeypatch, *seconds):
    """The body is timed first, and then each tiling."""
    times = iter(seconds)
    monkeypatch.setattr(trial, "_seconds", lambda *_: next(times, 9))


def run(fn=layer, xs=None):
    xs = point(2, 20) if xs is None else xs
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(jax.vmap(fused(fn, kernels=on)))(xs) for on in (True, False))
    assert_near(got, want)


def test_the_fastest_tiling_wins_and_is_remembered(gpu, monkeypatch, tmp_path):
    clock(monkeypatch, 5, 4, 3)
    run()
    run()
    assert gpu.verdicts == [trial.Verdict(1)]
    (stored,) = tmp_path.glob("*/sparselap.json")
    assert json.loads(stored.read_text())["version"] == 1


def test_a_slower_kernel_is_dropped_quietly(gpu, monkeypatch):
    clock(monkeypatch, 1)
    run()
    assert gpu.verdicts == [trial.Verdict(None)]


def changed(old, new):
    return lambda source: replace(source, lines=tuple(x.replace(old, new) for x in source.lines))


def test_a_wrong_kernel_is_dropped_with_a_warning(gpu):
    gpu.edit = changed("< 20)", "< 19)")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"blocks.py:\d+.* differs from plain JAX"):
            run()
    assert len(gpu.verdicts) == 2  # It is not remembered.


def test_a_kernel_that_fails_is_dropped_with_a_warning(gpu):
    gpu.edit = changed("tl.dot", "tl.missing")
    with pytest.warns(RuntimeWarning, match="failed to build or to run"):
        run()


def test_every_kernel_agrees_with_its_body_on_random_operands(gpu, monkeypatch):
    def fn(x):
        q = blocks.local(x.at[0].set(1.0), 4)  # Some of its slots are unused.
        h = blocks.ATTENTION["masked"](q, q, blocks.mixed(x, 4, 4), 2).reshape(4, 4)
        return jnp.linalg.slogdet(blocks.layer_norm(q + blocks.dense(h, 4)) + 3 * jnp.eye(4))[1]

    monkeypatch.setattr(jax, "process_count", lambda: 2)  # Then nothing is timed.
    run(fn, point(2, 4, 2))
    assert len(gpu.verdicts) >= 3 and set(gpu.verdicts) == {trial.Verdict(0)}


@pytest.mark.slow
def test_a_real_clock_gives_a_verdict_on_one_walker(gpu):
    assert_near(jax.jit(fused(layer))(point(20)), blocks.exact(layer, point(20)), 1e-2)
    assert [verdict.problem for verdict in gpu.verdicts] == [None]


def test_tune_tries_kernels_on_a_gpu(forced, monkeypatch):
    assert candidates.kernels() == [True] * (jax.default_backend() == "gpu")
    monkeypatch.setattr(candidates, "kernels", lambda: [True])
    tuned = sparselap.tune(layer, point(5), sparsity_threshold="auto", chunk_size=None)
    assert sorted((row.kernels, row.seconds > 0) for row in tuned.rows) == [
        (False, True),
        (True, True),
    ]
    assert "kernels" in str(tuned) and forced.names
