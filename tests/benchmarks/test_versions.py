"""The command `versions`, with real workers. No assertion depends on how long anything took."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.__main__ import main
from benchmarks.regression import changes, environments, results, rounds, worker
from benchmarks.regression.results import Failure, Fingerprint

pytestmark = pytest.mark.slow

MODEL = """
import os, signal
import jax.numpy as jnp
from layers import activation

def make():
    print("loading")
    return lambda w, x: activation(x @ w).sum(), jnp.ones((3, 4)), jnp.ones((5, 3))

def raises():
    raise ValueError("no [such] molecule")

def killed():
    os.kill(os.getpid(), signal.SIGKILL)
"""
QUICK = ["--rounds", "1", "--runs", "2", "--output", "out.json"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "layers.py").write_text("from jax.numpy import tanh as activation")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    return tmp_path


def test_records_a_users_model_and_gives_each_failure_a_row(folder, monkeypatch, capsys):
    def no_such_release(*args, **kwargs):
        raise Failure("does not install: no version")

    monkeypatch.setattr(environments, "_uv", no_such_release)
    workloads = ["model.py:raises", "model.py:killed", "model.py:make"]
    assert main(["versions", "0.99.0", "installed", "--workload", *workloads, *QUICK]) == 0
    missing, found = results.load(folder / "out.json").releases.values()
    assert [m.error for m in missing.workloads.values()] == ["does not install: no version"] * 3
    raises, killed, made = found.workloads.values()
    assert (
        raises.error == "model.py:11: ValueError: no [such] molecule" and "memory" in killed.error
    )
    (times,) = made.rounds
    assert len(times.laplacian) == len(times.plain) == 2 and times.tracing and times.compiling
    assert made.program.flops > 0 and made.program.hlo_ops["tanh"] >= 1
    assert made.program.fingerprints["value"].numbers == [pytest.approx(4 * jnp.tanh(3.0))] * 5
    assert found.versions["jax"] == jax.__version__ and "fast_min_max" in found.flags["XLA_FLAGS"]
    assert {"processor", "cores", "device"} <= found.hardware.keys()
    out = capsys.readouterr().out
    assert "no [such] molecule" in out and "loading" not in out


def test_rounds_interleave_and_an_interruption_keeps_what_was_measured(folder, monkeypatch):
    asked, prints = [], {x: {"numbers": [], "tolerances": []} for x in results.FINGERPRINTS}

    class Worker:
        def __init__(self, environment, name, plan):
            if name == "lapnet-14":
                raise KeyboardInterrupt
            self.answers = iter([{}, {"tracing": 1, "compiling": 1}])

        def __enter__(self):
            return self.ask

        def __exit__(self, *_):
            pass

        def ask(self, request=""):
            if request == "describe":
                return {"temporary_bytes": 1, "flops": 1, "hlo_ops": {}, "fingerprints": prints}
            asked.extend([self] * (request == "run"))
            return {"laplacian": len(asked), "plain": 1} if request else next(self.answers)

    monkeypatch.setattr(rounds, "_worker", Worker)
    command = "versions installed installed --workload pinn-50 lapnet-14 --rounds 2 --runs 2"
    with pytest.raises(SystemExit, match="130"):
        main(command.split())
    first, second = results.load(folder / "versions.json").releases.values()
    order = [[r.laplacian for r in x.workloads["pinn-50"].rounds] for x in (first, second)]
    assert order == [[[1, 4], [5, 8]], [[2, 3], [6, 7]]] and len(set(asked)) == 4
    assert list(first.workloads) == ["pinn-50"] and not list(folder.glob("*.partial"))


def test_a_workload_over_the_memory_limit_is_not_run():
    with pytest.raises(MemoryError, match="over --memory-limit"):
        list(worker.answers("pinn-50", small=True, memory_limit=-1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pinn-50", "is no release"),
        ("latest --workload missing.py:make", "psiformer-42"),
        ("latest --output nowhere/out.json", "cannot be written"),
        ("latest --rounds 0", "at least 1"),
        ("latest --memory-limit 0", "must be a positive"),
    ],
)
def test_bad_arguments(folder, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["versions", *arguments.split()])
    assert message in capsys.readouterr().err


def test_an_environment_gets_a_supported_python_and_is_kept(tmp_path, monkeypatch):
    calls = []

    def uv(*args, given="", **variables):
        calls.append(" ".join(map(str, args)))
        if "3.12" in args:
            raise Failure("needs Python 3.13")
        if args[0] == "venv":
            (args[-1] / "bin").mkdir(parents=True)
            (args[-1] / "bin" / "python").touch()
        return "jax==0.20.1\n"

    monkeypatch.setattr(environments, "_uv", uv)
    first = environments.prepare("latest", tmp_path, "13", ["flax"])
    assert first.label == "0.20.1" and calls[-1].endswith("jax[cuda13]==0.20.1 flax")
    assert environments.prepare("0.20", tmp_path, "13", ["flax"]) == first
    (made,) = (call for call in calls if call.startswith("venv"))
    assert "--python 3.13" in made
    assert environments.prepare("0.20.1", tmp_path, None, []).python != first.python


def test_hlo_ops_are_counted_by_kind():
    text = """
%fused (p: f32[2]) -> f32[2] {
  ROOT %a.1 = f32[2]{0} add(%p, %p), metadata={op_name="jit(f)/ tanh(x)"}
}
  %f = f32[2]{0} fusion(%x), kind=kLoop, calls=%fused
  %lu = (f32[2,2]{0,1}, s32[2]{0}) custom-call(%m), custom_call_target="lapack_sgetrf_ffi"
"""
    assert worker.hlo_ops(text) == {"add": 1, "custom-call:lapack_sgetrf_ffi": 1, "fusion:Loop": 1}
    assert (worker.epsilon(text), worker.epsilon("%x = f64[] add()")) == (2**-23, 2**-52)


def test_fingerprints_allow_for_rounding_and_for_nothing_more():
    walkers = jnp.array([[1.0, 2.0], [1.0, 1.00001], [1.0, 1.0]], jnp.float32)

    def differ(factors):
        def fingerprint(scale):
            def program(_, xs):
                return xs.sum(1), 1j * xs, scale / (xs[:, 1] - xs[:, 0])

            return Fingerprint(**worker.fingerprints(program, None, walkers, 2**-23)["Laplacian"])

        return changes._difference(fingerprint(1), fingerprint(jnp.array(factors)))

    assert not differ([1.0001, 1.02, 1]) and differ([1.002, 1, 1])
    assert "became not finite" in differ([jnp.nan, 1, 1])
