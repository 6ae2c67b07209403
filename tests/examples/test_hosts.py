import multiprocessing
import re
import time

import numpy as np
import pytest

from examples import hosts

pytestmark = pytest.mark.slow


def test_two_processes_agree_with_one(capfd, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Children do not read conftest.py.
    results = []
    for processes in (1, 2):
        hosts.main([f"--processes={processes}", "--walkers=8"])
        output = capfd.readouterr().out
        assert re.findall(r"Processes +(\d+)", output) == [str(processes)]
        *energies, mean = map(float, re.findall(r"(\S+) Ha", output))
        assert len(set(energies)) == 8
        assert mean == pytest.approx(np.mean(energies), rel=1e-9)
        results.append(energies)
    np.testing.assert_allclose(*results, rtol=1e-9)


def second_fails(rank, processes, address, count):
    hosts.join_locally(rank, processes, address, count + rank)


def test_a_failing_process_stops_the_other(capfd):
    start = time.monotonic()
    with pytest.raises(SystemExit, match="exited with status 1"):
        hosts.launch(second_fails, 2, 8)
    assert time.monotonic() - start < 90  # JAX's own time limits start at 100 s.
    assert not multiprocessing.active_children()
    assert "9 walkers do not divide among" in capfd.readouterr().err


@pytest.mark.parametrize("option", ["--processes=0", "--walkers=0", "--walkers=3", "--slurm"])
def test_command_refuses_a_bad_option(option, capsys, monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with pytest.raises(SystemExit, match="2"):
        hosts.main([option])
    assert f"argument {option.split('=')[0]}:" in capsys.readouterr().err
