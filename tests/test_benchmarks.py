import re

import jax
import pytest

from benchmarks import methods, models, precision, scaling, thresholds
from benchmarks.__main__ import main
from benchmarks.measure import measure
from examples import local_energy


def small():
    return models.pinn(3, 2, hidden=(4,))


def test_command_prints_a_table(capsys):
    assert main(["--small", "--against", "loop", "--runs", "1", "pinn-50"]) == 0
    out = capsys.readouterr().out
    assert "| pinn-50" in out and "vs loop" in out and jax.__version__ in out


def test_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["psiformer"])
    assert "psiformer-42" in capsys.readouterr().err


def test_a_method_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(methods, "with_loop", lambda f, x: (f(x), x, f(x)))
    result = measure("pinn", small, ["sparselap", "loop"], 1, 1e9, print)
    assert result.disagrees and result.best("loop") is None and result.best("sparselap")


def test_a_setting_over_the_memory_limit_is_skipped_with_a_note():
    result = measure("pinn", small, ["sparselap"], 1, -1, print)
    assert not result.measurements and "needs" in result.notes[0]


def test_scaling_prints_each_size_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(scaling, "SETTINGS", scaling.SETTINGS[:1])  # folx is not a test dependency.
    scaling.main(["--models", "node-mlp", "--largest", "300", "--plot", str(tmp_path / "plot.png")])
    out = capsys.readouterr().out
    assert "| node-mlp | 300 | sparselap |" in out and "1000" not in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_sweep_lists_each_threshold_that_changes_the_program(capsys, monkeypatch):
    monkeypatch.setitem(thresholds.WORKLOADS, "tiny", lambda: models.patch_mlp(4, 2, 3, width=2))
    thresholds.main(["tiny", "--runs", "1"])
    assert re.search(r"`tiny` .* 0: [\d.]+, 1: [\d.]+, 3: [\d.]+ \|", capsys.readouterr().out)


def test_precision_samples_the_square_of_the_wave_function():
    gaussian = models.Workload(lambda _, x: -(x**2).sum() / 4, None, jax.numpy.zeros((2000, 2)))
    assert precision.sampled(gaussian).var() == pytest.approx(1, abs=0.1)


def test_example_agrees_with_autodiff(capsys):
    local_energy.main()
    errors = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "error" in line
    ]
    assert len(errors) == 2 and max(errors) < 1e-8
