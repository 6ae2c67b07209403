"""The trial that a kernel passes on a GPU. Without one, the interpreter stands in."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from benchmarks import models
from sparselap import compat
from sparselap.diagnostics import candidates
from sparselap.kernels import verdicts
from sparselap.kernels.runtime import autotune, choice, launch
from sparselap.kernels.runtime.build import Built
from sparselap.kernels.runtime.chips import H100, Chip
from sparselap.kernels.runtime.interpret import is_interpreted
from sparselap.kernels.runtime.launch import Launch
from tests.kernels import blocks
from tests.kernels.blocks import assert_near, fused, point

interpreted = pytest.mark.skipif(not is_interpreted(), reason="it plants a fault of the device")


def layer(x):
    return jnp.tanh(blocks.dense(blocks.mixed(x, 2, 20), 40))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Records each trial's verdict. `edit(source, tiling)` may change a kernel's source."""
    state = SimpleNamespace(verdicts=[], edit=lambda source, _: source)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    choose, build, try_tilings = choice.choose, autotune.Candidate.launch, autotune.try_tilings

    def edited(candidate, number, chip):
        source = state.edit(candidate.source, number)
        if is_interpreted():
            return Launch(source, source.tilings[number], candidate.batched, None)
        return build(candidate._replace(source=source), number, chip)

    def recorded(*args):
        state.verdicts.append(try_tilings(*args))
        return state.verdicts[-1]

    monkeypatch.setattr(autotune.Candidate, "launch", edited)
    monkeypatch.setattr(autotune, "try_tilings", recorded)
    if is_interpreted():
        monkeypatch.setattr(choice, "choose", lambda x, _, *rest: choose(x, "cuda", *rest))
        monkeypatch.setattr(choice, "gpu", lambda _: jax.devices()[0])
        monkeypatch.setattr(Chip, "of", lambda _: H100)
        monkeypatch.setattr(autotune, "_MOST_REPEATS", 1)
        monkeypatch.setattr(compat, "require_triton_calls", lambda _: None)
    verdicts.REACHED.clear()
    return state


def clock(monkeypatch, *seconds):
    """The body is timed first, and then each tiling that agrees."""
    times = iter(seconds)
    monkeypatch.setattr(autotune, "_seconds", lambda *_: next(times, 9))


def run(fn=layer, xs=None):
    xs = point(2, 20) if xs is None else xs
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(jax.vmap(fused(fn, kernels=on)))(xs) for on in (True, False))
    assert_near(got, want)


def changed(old, new, only=None):
    def edit(source, number):
        lines = (tuple(x.replace(old, new) for x in code.lines) for code in source.codes)
        codes = tuple(code._replace(lines=x) for code, x in zip(source.codes, lines, strict=True))
        assert codes != source.codes
        return replace(source, codes=codes) if only in (None, number) else source

    return edit


def outcomes(verdict):
    return [attempt.outcome for attempt in verdict.attempts]


def test_the_fastest_tiling_wins_and_is_remembered_and_shown(gpu, monkeypatch, tmp_path):
    assert "No kernel" in str(sparselap.kernel_trials())
    clock(monkeypatch, 5, 4, 3)
    run()
    verdicts.REACHED.clear()
    run()
    (verdict,) = gpu.verdicts
    assert verdict.chosen == 1 and set(outcomes(verdict)) == {"agrees"}
    (stored,) = tmp_path.glob("*/sparselap.json")
    assert json.loads(stored.read_text())["version"] == 2
    assert sparselap.kernel_trials().verdicts == (verdict,)
    title, _, plain, _, winner, *_ = str(sparselap.kernel_trials()).splitlines()
    assert "blocks.py" in title and "5 s" in plain and winner.startswith("*") and " s " in winner


def test_a_slower_kernel_is_dropped_quietly(gpu, monkeypatch):
    clock(monkeypatch, 1)
    run()
    assert [x.chosen for x in gpu.verdicts] == [None]


def test_a_tiling_that_skips_stores_is_dropped_alone(gpu, monkeypatch):
    """XLA gives a kernel the buffers that the one before has written, and so does this test."""
    if is_interpreted():
        interpret, last = launch.interpret, {}

        def in_used_buffers(*args):
            for i, y in enumerate(outputs := interpret(*args)):
                np.copyto(y, last.get((i, y.shape), y), where=np.isnan(y))
                last[i, y.shape] = y
            return outputs

        monkeypatch.setattr(launch, "interpret", in_used_buffers)
    gpu.edit = changed("tl.store(", "if walker == 0: tl.store(", only=1)
    clock(monkeypatch, 5, 4, 3)
    with pytest.warns(RuntimeWarning, match=r"blocks.py:\d+.* differs from plain JAX.* 1 of its"):
        run()
    (verdict,) = gpu.verdicts
    assert outcomes(verdict)[:3] == ["agrees", "differs", "agrees"] and verdict.chosen == 2
    assert np.isfinite(verdict.attempts[1].error) or not is_interpreted()


def test_a_wrong_kernel_is_dropped_with_a_warning(gpu):
    gpu.edit = changed("< 20)", "< 19)")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"differs from plain JAX.* plain JAX runs"):
            run()
    assert len(gpu.verdicts) == 2  # It is not remembered.


def test_a_tiling_that_fails_is_dropped_alone(gpu, monkeypatch):
    gpu.edit = changed("tl.load", "tl.missing", only=0)
    clock(monkeypatch, 5, 4)
    with pytest.warns(RuntimeWarning, match="fails to build or to run"):
        run()
    assert outcomes(gpu.verdicts[0])[:2] == ["fails", "agrees"] and gpu.verdicts[0].chosen == 1


@interpreted
def test_a_tiling_that_kills_the_device_is_named_and_then_left_out(gpu, monkeypatch):
    gpu.edit = changed("tl.load", "tl.missing", only=0)
    monkeypatch.setattr(autotune, "_is_alive", lambda: False)
    clock(monkeypatch, 5, 5, 4)
    with pytest.raises(RuntimeError, match=r"blocks.py:\d+.* crashed the GPU .* d=32 .*anew"):
        run()
    run()
    assert outcomes(gpu.verdicts[0])[:2] == ["skipped", "agrees"] and gpu.verdicts[0].chosen == 1


def test_tilings_are_built_side_by_side(gpu, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)

    def edit(source, number):
        if number < 2 and not gpu.verdicts:
            meeting.wait()
        return source

    gpu.edit = edit
    monkeypatch.setattr(autotune.os, "cpu_count", lambda: 3)
    clock(monkeypatch, 1)
    run()
    assert set(outcomes(gpu.verdicts[0])) == {"agrees"}


@pytest.mark.parametrize(
    ("name", "value"), [("jax_transfer_guard", "disallow"), ("jax_debug_nans", True)]
)
def test_a_global_check_drops_no_kernel(gpu, monkeypatch, name, value):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    traced, before = jax.jit(fused(layer)).trace(point(20)), jax.config.values[name]
    jax.config.update(name, value)
    try:
        with jax.transfer_guard("allow"):  # Only for this thread.
            traced.lower()
    finally:
        jax.config.update(name, before or ("allow" if name == "jax_transfer_guard" else False))
    assert [x.chosen for x in gpu.verdicts] == [0]


@pytest.mark.slow
def test_every_kernel_agrees_with_its_body_on_random_operands(gpu, monkeypatch):
    def fn(x):
        q = blocks.local(x.at[0].set(1.0), 4)  # Some of its slots are unused.
        h = blocks.ATTENTION["masked"](q, q, blocks.mixed(x, 4, 4), 2).reshape(4, 4)
        a = blocks.layer_norm(q + blocks.dense(h, 4)) + 3 * jnp.eye(4)
        return jnp.linalg.slogdet(a)[1] + jnp.linalg.slogdet(a * jnp.exp(1j * q))[1]

    monkeypatch.setattr(jax, "process_count", lambda: 2)  # Then nothing is timed.
    run(fn, point(2, 4, 2))
    assert len(gpu.verdicts) >= 4
    assert {(x.chosen, x.plain_seconds) for x in gpu.verdicts} == {(0, None)}


@pytest.mark.parametrize("name", blocks.cases(blocks.ATTENTION, "static where", "gain by head"))
def test_each_spelling_of_attention_passes_its_trial(gpu, monkeypatch, name):
    def fn(x):
        return blocks.ATTENTION[name](*(blocks.mixed(x, 5, 4, seed) for seed in range(3)), 2)

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    jax.jit(fused(fn)).lower(point(2))
    assert {x.chosen for x in gpu.verdicts if x.kernel == "attention"} == {0}


@pytest.mark.slow
def test_a_small_launch_is_repeated_within_one_call(gpu, monkeypatch):
    monkeypatch.setattr(autotune, "_MOST_REPEATS", 3)
    runs, interpret = [], launch.interpret
    monkeypatch.setattr(launch, "interpret", lambda *args: runs.append(1) or interpret(*args))
    clock(monkeypatch, 6)
    assert_near(jax.jit(fused(layer))(point(20)), blocks.exact(layer, point(20)), 1e-2)
    (verdict,) = gpu.verdicts
    assert verdict.plain_seconds == 2 and not verdict.faults
    assert len(runs) == 3 * len(verdict.attempts) * is_interpreted()


def test_a_real_clock_counts_one_call():
    calls = []
    assert autotune._seconds(lambda x: calls.append(x), [1]) > 0 and len(calls) == 15


@pytest.mark.slow
def test_a_trial_fills_the_device(monkeypatch):
    found, (fn, params, walkers) = [], models.psiformer(42, 1, layers=1)
    monkeypatch.setattr(choice, "choose", lambda candidate, *_: found.append(candidate))
    jax.jit(jax.vmap(fused(fn, argnums=1), (None, 0))).lower(params, walkers)

    def tried(candidate, real, memory=60e9):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": memory})
        return autotune.walkers_to_try(candidate, H100, device, real)

    for x in found:
        fewest = min(tiling.steps(*x.source.grid) for tiling in x.source.tilings)
        assert tried(x, 4096) * fewest >= 8 * H100.cores and tried(x, 4096) < 1000
        assert tried(x, 5) == 5 and tried(x, 4096, 4e9) * x.bytes_per_walker < 0.3e9
    assert {x.source.kind for x in found} == {"rows", "attention", "determinant"}


def test_the_trial_is_given_the_programs_device(monkeypatch):
    heard, device = [], jax.devices()[-1]
    monkeypatch.setattr(choice, "choose", lambda _, __, devices, ___: heard.extend(devices))
    jax.jit(fused(layer)).lower(jax.device_put(point(20), device))
    assert heard == [device]
    monkeypatch.setattr(choice, "backends", lambda: ["cuda"])
    monkeypatch.setattr(jax, "local_devices", lambda backend: ["first", device])
    assert (choice.gpu(heard), choice.gpu([])) == (device, "first")


def test_what_a_chip_refuses():
    (rows, attention) = (
        next(x for x in blocks.sources(blocks.block, point(5)) if x.kind == kind)
        for kind in ("rows", "attention")
    )

    def why_unusable(source, ptx="", shared=0, spills=False, spilling=True):
        built = Built("", ptx, 103, shared, spills)
        return H100.why_unusable(Launch(source, source.tilings[0], (), built), spilling)

    assert "shared memory" in why_unusable(rows, shared=228 * 1024)
    assert "spills" in why_unusable(rows, spills=True, spilling=False)
    assert "Blackwell" in why_unusable(attention, "tcgen05.mma")
    assert not why_unusable(rows, "tcgen05.mma", 227 * 1024, spills=True)
    b300 = {"compute_capability": "10.3", "shared_memory_per_block_optin": 232448}
    assert Chip.of(SimpleNamespace(device_kind="", core_count=148, **b300))[1:] == (
        103,
        148,
        232448,
    )


def test_a_failure_to_build_without_a_gpu_is_a_warning_and_the_body_runs(gpu, monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas is broken")

    monkeypatch.setattr(choice, "gpu", lambda _: None)
    gpu.edit = fail
    with pytest.warns(RuntimeWarning, match=r"blocks.py:\d+.*ptxas is broken.* plain JAX runs"):
        run()
    (verdict,) = sparselap.kernel_trials().verdicts
    assert verdict.chosen is None and set(outcomes(verdict)) == {"fails"}


def test_without_a_gpu_the_next_tiling_replaces_one_that_fails_to_build(gpu, monkeypatch):
    monkeypatch.setattr(choice, "gpu", lambda _: None)
    gpu.edit = lambda source, number: source if number else 1 / 0
    with pytest.warns(RuntimeWarning, match=r"fails to build.* 1 of its .*another tiling runs"):
        run()
    assert [x.chosen for x in sparselap.kernel_trials().verdicts] == [1]


def test_an_older_jax_is_refused_on_a_gpu(monkeypatch):
    traced = jax.jit(fused(layer)).trace(point(20))
    monkeypatch.setattr(jax, "__version_info__", (0, 8, 1))
    with pytest.raises(RuntimeError, match=r"blocks.py:\d+.*jax 0\.8\.2 or later"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.slow
def test_tune_tries_kernels_on_a_gpu(forced, monkeypatch):
    assert candidates.kernels() == [True] * (jax.default_backend() == "gpu")
    monkeypatch.setattr(candidates, "kernels", lambda: [True])
    tuned = sparselap.tune(layer, point(5), sparsity_threshold="auto", chunk_size=None)
    assert sorted((row.kernels, row.seconds > 0) for row in tuned.rows) == [
        (False, True),
        (True, True),
    ]
    assert "kernels" in str(tuned) and forced.names
