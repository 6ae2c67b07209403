import re
from pathlib import Path

import jax
import pytest

from benchmarks import devices, methods, models, operators, precision, scaling, tables, thresholds
from benchmarks.__main__ import main
from benchmarks.measure import Measurement, Result, measure, race
from benchmarks.methods import Setting
from benchmarks.plans import CPU, Job
from examples import graphs, local_energy

pytestmark = pytest.mark.slow

QUICK = ["--small", "--against", "loop", "--runs", "1"]


def small():
    return models.pinn(3, 2, hidden=(4,))


def test_command_prints_a_table(capsys):
    assert main([*QUICK, "pinn-50"]) == 0
    out = capsys.readouterr().out
    assert "| pinn-50" in out and "vs loop" in out and jax.__version__ in out


def test_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["psiformer"])
    assert "psiformer-42" in capsys.readouterr().err


def test_a_method_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(methods, "with_loop", lambda f, x: (f(x), x, f(x)))
    result = measure(Job("pinn"), small, ["sparselap", "loop"], 1, 1e9, print)
    assert result.failed and result.best("loop") is None and result.best("sparselap")


def test_a_plain_vmap_is_judged_against_the_best_loop_and_folx_at_its_best():
    def timed(method, batching, seconds, size=1e6):
        return Measurement(Setting(method, batching), print, size, 0, 0, 0, [seconds])

    others = [timed("sparselap", "map", 1), timed("folx", "vmap", 9), timed("folx", "loop", 2.1)]

    def goals(*ours):
        found = Result(Job("pinn-50"), [timed("sparselap", "vmap", *ours), *others], [])
        return [line.partition("goal of ")[2] for line in tables.goals([found], CPU)]

    assert goals(1.05) == [
        "1.0x over folx met (2.00x)",
        "1.1x the best loop's time in 200 MB met (1.05x, 1 MB)",
    ]
    assert "MISSED" in goals(1.2)[1] and "MISSED" in goals(1, 3e8)[1]
    assert len(CPU.workload("pinn-50", small=False).walkers) == 2048


def test_the_headline_sets_a_plain_vmap_against_folx_at_its_best():
    seconds = {(4, "map"): 3, (4, "loop"): 2, (4, "vmap"): 9, (None, "vmap"): 0.5}
    built = []

    def build(setting, _):
        built.append((setting.threshold, setting.batching))
        found = Measurement(setting, print, 0, 0, 0)
        found.run = lambda _: seconds.get((setting.threshold, setting.batching), 5)
        return found

    result, plan = Result(Job("psiformer-42"), [], []), CPU._replace(own_loops=False)
    race(result, small(), ["sparselap", "folx"], 2, 1e9, print, plan, build)
    assert set(built) == {*seconds, (0, "map"), (6, "map"), (8, "map")}
    assert "4.00x as fast as folx" in tables.headline([result], plan)


def test_a_setting_over_the_memory_limit_is_skipped_with_a_note():
    result = measure(Job("pinn"), small, ["sparselap"], 1, -1, print)
    assert not result.measurements and "needs" in result.notes[0]


@pytest.mark.parametrize(
    "flag",
    ["--walkers 0", "--deadline 0", "--deadline nan", "--folx-thresholds -1", "--output no/file"],
)
def test_bad_flags_are_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*QUICK, *flag.split()])
    assert f"error: {flag.split()[0]}" in capsys.readouterr().err


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    cpu, gpu = (str(tmp_path_factory.mktemp("results") / name) for name in ("cpu", "gpu"))
    pytest.importorskip("triton")
    assert main([*QUICK, "--output", cpu, "pinn-50"]) == 0
    assert main([*QUICK, "--output", gpu, "--plan", "gpu", "--walkers", "5", "pinn-50"]) == 0
    return cpu, gpu


def test_report_merges_runs_and_compares_within_each(saved, capsys):
    versions = Path(__file__).parent / "format-1.json"
    assert main(["report", *saved, str(versions)]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in x.split("|")[1:]] for x in lines if x.startswith("| pinn")]
    assert [(r[1][-3:], r[3], r[4], r[5].partition(" (")[0], r[7][-4:]) for r in rows] == [
        ("[1]", "2", "default", "sparselap", "loop"),
        ("[1]", "2", "default", "loop", ""),
        ("[2]", "5", "default", "sparselap", "loop"),
        ("[2]", "5", "default", "loop", ""),
        ("[2]", "5", "default", "sparselap + kernels", "loop"),
        ("[2]", "5", "highest", "sparselap", "loop"),
        ("[2]", "5", "highest", "loop", ""),
        ("[2]", "5", "highest", "sparselap + kernels", "loop"),
    ]
    assert float(rows[5][7].partition("x")[0]) == pytest.approx(
        float(rows[6][6]) / float(rows[5][6]), rel=0.02, abs=0.01
    )
    assert any("installed+++" in line for line in lines)
    assert Path(saved[0]).with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_compare_pairs_only_like_with_like(saved, capsys):
    assert main(["compare", saved[1], saved[1]]) == 0
    assert "5 walkers, highest: sparselap + kernels" in capsys.readouterr().out
    for files, message in ((saved, "no workload is in both"), (saved[:1], "Pass NEW too")):
        with pytest.raises(SystemExit, match="2"):
            main(["compare", *files])
        assert message in capsys.readouterr().err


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


def test_operators_agree_with_their_peers(capsys, monkeypatch):
    monkeypatch.delitem(operators.LAPLACIANS, "folx")
    monkeypatch.setitem(
        operators.CASES, "pinn-50", operators.CASES["pinn-50"]._replace(small=small)
    )
    operators.main(["--small", "--runs", "1"])
    out = capsys.readouterr().out
    assert "| Training step |" in out and "differs" not in out and "raises" not in out


def test_memory_table(capsys, monkeypatch):
    monkeypatch.setattr(models, "psiformer", lambda n, batch, atoms: models.mixed_mlp(n, batch, 30))
    devices.main(["--electrons", "20", "--devices", "1", "4", "--chunk-size", "2"])
    one, four, windows = map(float, capsys.readouterr().out.split("|")[-4:-1])
    assert one > 2 * four > 2 * windows


def test_graph_example_agrees_with_autodiff(capsys, monkeypatch):
    monkeypatch.setattr(graphs, "ELECTRONS", 20)
    monkeypatch.setattr(graphs, "NODES", 20)
    graphs.main()
    found = re.findall(r"Laplacian (\S+)", capsys.readouterr().out)
    assert len(found) == 4 and found[::2] == found[1::2]


def test_example_agrees_with_autodiff(capsys):
    local_energy.main()
    errors = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "error" in line
    ]
    assert len(errors) == 2 and max(errors) < 1e-8


@pytest.mark.parametrize("command", [main, scaling.main, thresholds.main])
@pytest.mark.parametrize("limit", ["0", "-1", "nan"])
def test_a_memory_limit_must_be_positive(capsys, command, limit):
    with pytest.raises(SystemExit):
        command([f"--memory-limit={limit}"])
    assert "--memory-limit must be a positive" in capsys.readouterr().err
