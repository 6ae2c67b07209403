import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks import devices, methods, models, operators, precision, scaling, tables, thresholds
from benchmarks.__main__ import main, parse
from benchmarks.measure import Measurement, Result, measure
from benchmarks.methods import Setting
from benchmarks.plans import CPU, GPU, Job
from benchmarks.regression import results
from benchmarks.workloads import CASES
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


@pytest.mark.parametrize("plan", [CPU, GPU])
def test_a_method_that_disagrees_is_not_timed(monkeypatch, plan):
    monkeypatch.setattr(methods, "with_loop", lambda f, x: (f(x), x, f(x)))
    exact = {}
    for job in plan.jobs(["pinn"]):
        result = measure(job, small, ["sparselap", "loop"], 1, 1e9, print, plan, exact)
        assert result.disagrees and result.best("loop") is None and result.best("sparselap")
    assert len(exact) == 2


def test_a_setting_over_the_memory_limit_is_skipped_with_a_note():
    result = measure(Job("pinn"), small, ["sparselap"], 1, -1, print)
    assert not result.measurements and "needs" in result.notes[0]


def test_the_back_end_chooses_the_plan(monkeypatch):
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda name: True)
    for backend, plan in (("cpu", CPU), ("gpu", GPU)):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        chosen = parse([]).plan
        assert chosen == plan._replace(peers=list(plan.peers), thresholds=list(plan.thresholds))
    assert not parse(["--plan", "cpu"]).plan.gpu


def test_workloads_with_a_goal_go_first():
    targets = ["psiformer-42", "lapnet-42", "ferminet-42"]
    jobs = [job[:2] for job in GPU.jobs([])]
    assert jobs[:6] == [(name, matmul) for matmul in ("default", "highest") for name in targets]
    assert len(jobs) == 2 * len(CASES) and CPU.jobs([]) == [Job(name) for name in CASES]
    assert len(GPU.workload("pinn-50", small=True).walkers) == 256


def test_the_memory_limit_is_a_share_of_the_device(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 50e9})
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert (GPU.memory_limit(), CPU.memory_limit()) == (40e9, 8e9)


def test_a_gpus_goals_are_judged_with_kernels():
    def timed(method, variant, seconds):
        return Measurement(Setting(method, "vmap", None, variant), print, 0, 0, 0, 0, [seconds])

    times = [timed("sparselap", None, 2), timed("sparselap", "kernels", 1), timed("folx", None, 2)]
    rows = [row for job in GPU.jobs([])[1:3] for row in Result(job, times, []).rows()]
    assert tables.goals(rows, GPU) == [
        "lapnet-42 at default + kernels: goal of 2.5x over folx MISSED (2.00x)",
        "ferminet-42 at default + kernels: goal of 2.0x over folx met (2.00x)",
    ]


def test_each_precision_reaches_the_program(monkeypatch):
    seen, real = set(), methods.sparselap.value_grad_and_laplacian

    def spy(f, chunk_size, kernels):
        seen.add((jax.config.jax_default_matmul_precision, kernels))
        return real(f, chunk_size=chunk_size, kernels=kernels)

    monkeypatch.setattr(methods.sparselap, "value_grad_and_laplacian", spy)
    for job in GPU.jobs(["pinn"]):
        measure(job, small, ["sparselap"], 1, 1e9, print, GPU)
    assert seen - {(None, False)} == {
        ("default", False),
        ("default", True),
        ("highest", False),
        ("highest", True),
    }


def test_walkers_are_chunked_to_fit_the_limit():
    def run(limit):
        def make():
            return models.pinn(3, 64, hidden=(16, 16))

        return measure(Job("pinn"), make, ["sparselap", "loop"], 1, limit, print, GPU).measurements

    limit = min(m.temporary_bytes for m in run(1e9)) / 2
    assert [bool(m.setting.chunk) and m.temporary_bytes <= limit for m in run(limit)] == [True] * 2


def exhaust(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")


def test_running_out_of_memory_is_a_note(monkeypatch, capsys):
    run = Measurement.run
    monkeypatch.setattr(
        Measurement, "run", lambda m, w: (run if m.setting.chunk else exhaust)(m, w)
    )
    result = measure(Job("pinn"), small, ["sparselap"], 1, 1e9, print, GPU)
    assert result.best("sparselap").setting.chunk == 1 and "out of device memory" in result.notes[0]
    monkeypatch.setattr(command, "measure", exhaust)
    assert main([*QUICK, "--plan", "gpu", "pinn-50"]) == 0
    assert "pinn-50 at highest: the device ran out of memory" in capsys.readouterr().out


def test_the_deadline_names_what_it_skips_and_keeps_the_rest(monkeypatch, capsys, tmp_path):
    clock, file = iter([0, 479, 481]), tmp_path / "out.json"
    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert main([*QUICK, "--plan", "gpu", "--output", str(file), "pinn-50"]) == 0
    assert "--deadline of 8 minutes: pinn-50 at highest\n" in capsys.readouterr().out
    (release,) = results.load(file).releases.values()
    assert [results.Key.parse(name).matmul for name in release.workloads] == ["default"] * 3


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
