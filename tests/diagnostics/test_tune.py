"""No test reads a clock: each candidate's seconds are made up from its setting."""

import io
import itertools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import sparselap
from sparselap import tune
from sparselap.diagnostics import candidates, memory
from sparselap.diagnostics.search import Search
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.timing import TimedProgram
from tests.oracle import assert_close, normal

X, W = normal(6, 3), normal(3, 16)


def model(w, x):
    h = jnp.tanh(x @ w)
    return jnp.sin(h * h.sum(0)).sum()


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` times each setting as `seconds(setting)`, and lists the sampled ones."""
    searches, sampled, run = [], [], Search.run
    monkeypatch.setattr(Search, "run", lambda s, *a, **k: (searches.append(s), run(s, *a, **k)))

    def install(seconds):
        def sample(program):
            (setting,) = (s for s, other in searches[-1].programs.items() if other is program)
            sampled.append(setting)
            program.samples.append(seconds(setting))

        monkeypatch.setattr(TimedProgram, "sample", sample)
        return sampled

    return install


def test_finds_the_fastest_and_its_options_can_be_passed_on(clock, capsys):
    sampled = clock(lambda s: 1.5 - 0.3 * (s.chunk_size == 9) - 0.2 * (s.max_batch_size == 3))
    tuned = tune(model, W, X, argnums=1, batch_size=9)
    assert tuned.best == {"argnums": 1, "sparsity_threshold": "auto", "chunk_size": 9}
    assert tuned.max_batch_size == 3 and tuned.rows[0].note == "best"
    assert "1.30x as fast as the defaults" in str(tuned) and "Compile" in str(tuned)
    assert "no winner" not in str(tuned)
    assert "chunk_size=9" in capsys.readouterr().err
    assert len(set(sampled[-len(tuned.rows) :])) == len(tuned.rows)  # The last round has each once.
    walkers = normal(9, 6, 3)
    one = sparselap.forward_laplacian(model, **tuned.best)
    got = sparselap.batched_vmap(one, tuned.max_batch_size, (None, 0))(W, walkers).laplacian
    assert_close(got[4], sparselap.laplacian(model, argnums=1)(W, walkers[4]))
    figure = tuned.plot()
    figure.savefig(io.BytesIO())
    assert len(figure.axes[0].patches) == len(tuned.rows)


@pytest.mark.core
def test_differences_within_noise_keep_the_defaults(clock):
    jitter = itertools.cycle([0, 0.3, 0.1, 0.4, 0.2])
    clock(lambda s: 1 + next(jitter) - 0.08 * (s.sparsity_threshold == 0))
    tuned = tune(model, W, X, argnums=1, chunk_size=18)
    assert tuned.best == {"argnums": 1, "sparsity_threshold": "auto", "chunk_size": 18}
    assert tuned.max_batch_size is None and "All differences in time are noise" in str(tuned)
    assert "leaves no winner among 3 candidates" in " ".join(str(tuned).split())
    # A threshold of 3 gives the program of "auto", and so is no candidate.
    assert {row.sparsity_threshold for row in tuned.rows} == {"auto", 0, 1}


def test_a_candidate_over_the_memory_limit_is_never_run(clock):
    sampled = clock(lambda s: 1 / s.max_batch_size)
    options = {"argnums": 1, "sparsity_threshold": "auto", "chunk_size": 18}
    tuned = tune(model, W, X, batch_size=256, memory_limit=1e6, **options)
    skipped = [row for row in tuned.rows if row.note == "over the memory limit"]
    assert skipped and all(row.bytes > 1e6 and row[:3] not in sampled for row in skipped)
    assert 1 < tuned.max_batch_size < 256 and tuned.rows[0].bytes <= 1e6


def test_says_what_it_would_take_when_nothing_fits():
    with pytest.raises(ValueError, match=r"test_tune.py.*no candidate fits into 8 B.*smallest"):
        tune(jnp.sin, X, memory_limit=8, chunk_size=18)


def test_the_aux_counts_as_memory():
    def f(x):
        return x.sum(), ("label", jnp.resize(x, 10**6))

    with pytest.raises(ValueError, match="smallest needs 8 MB"):
        tune(f, X, has_aux=True, memory_limit=1e6, sparsity_threshold=0, chunk_size=18)


def test_a_candidate_that_disagrees_is_left_out(clock):
    @sparselap.custom_laplacian
    def square(a):
        return a**2

    @square.deflaplacian
    def _(a):  # Wrongly a mean over the directions, so the result depends on the windows.
        j = a.jacobian.dense_array
        return sparselap.Triple(a.x**2, 2 * a.x * j, 2 * a.x * a.laplacian + 2 * (j**2).mean(0))

    clock(lambda s: 0.1 if s.chunk_size else 1)
    with pytest.warns(UserWarning, match="disagree.*Laplacian of output"):
        tuned = tune(lambda x: square(x.sum()), X, sparsity_threshold=0)
    assert tuned.best["chunk_size"] is None and tuned.rows[-1].note == "disagrees"


@pytest.mark.core
def test_thresholds_are_the_widths_that_occur():
    def widening(x):
        h = jnp.tanh(x @ W)
        return jnp.sin(h[::2] + h[1::2]).sum()

    assert candidates.thresholds(Subject("tune", widening, [X], {})) == (18, [0, 1, 3, 6])


@pytest.mark.parametrize("count", [1, 2, 7, 126, 1000])
def test_window_and_batch_sizes_span_their_range(count):
    chunks, batches = candidates.chunk_sizes(count), candidates.batch_sizes(count)
    assert chunks[0] == count and min(chunks) <= 8 and (np.diff(chunks) < 0).all()
    assert (batches[0], batches[-1]) == (1, count) and (np.diff(batches) > 0).all()


@pytest.mark.parametrize("bad", [{"batch_size": 0}, {"memory_limit": "8GB"}, {"chunk_size": -1}])
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=rf"test_tune.py.*{next(iter(bad))}"):
        tune(jnp.sin, X, **bad)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "", "memory.max memory.current inactive_file"),
        (
            "4:cpu,memory:/job/step",
            "memory",
            "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file",
        ),
    ],
)
def test_the_limit_of_an_enclosing_cgroup_counts(monkeypatch, tmp_path, line, folder, names):
    (limit, usage, cache), job = names.split(), tmp_path / folder / "job"
    (job / "step").mkdir(parents=True)
    files = {
        limit: 9000,
        usage: 3000,
        "memory.stat": f"anon 1\n{cache} 500",
        f"step/{limit}": "max",
    }
    for name, text in files.items():
        (job / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"2:pids:/other\n{line}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    assert memory.free_bytes(jax.devices("cpu")[0]) == 6500


@pytest.mark.skipif(sys.platform != "linux", reason="psutil reads limits on Linux")
def test_the_limit_of_the_process_counts(monkeypatch):
    def rlimit(_, kind):
        return 9000 if kind == psutil.RLIMIT_DATA else psutil.RLIM_INFINITY, psutil.RLIM_INFINITY

    monkeypatch.setattr(psutil.Process, "rlimit", rlimit)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(data=10, vms=99))
    assert memory.free_bytes(jax.devices("cpu")[0]) == 8990


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 5}])
def test_the_hosts_memory_is_not_taken_for_a_gpus(monkeypatch, stats):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setattr("sparselap.diagnostics.tune.free_bytes", lambda _: memory.free_bytes(gpu))
    with pytest.raises(ValueError, match=r"test_tune.py:\d+: .*Pass `memory_limit`"):
        tune(jnp.sin, X)
