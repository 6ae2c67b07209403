"""`compare` and `report`, on recorded samples.

format-1.json is one release, named four times, in ten rounds on a machine whose speed drifted by a
factor of two. It also stands for the files that users keep, so it never changes.
"""

import copy
import json
import math
from itertools import permutations, product
from pathlib import Path

import pytest

from benchmarks.__main__ import main
from benchmarks.regression import changes, ratios, results
from benchmarks.regression.results import Measurement, Round

RECORDED = Path(__file__).with_name("format-1.json")
NAME = "sparse-attention-64"
HALVES = slice(5), slice(5, None)


def part(label, name, half, slower=1.0):
    whole = copy.deepcopy(results.load(RECORDED).releases[label].workloads[name])
    for times in whole.rounds:
        times.laplacian = [slower * seconds for seconds in times.laplacian]
    return Measurement(whole.program, whole.rounds[half])


def tries(slower, interleaved):
    """Five rounds against five: the same ones of two copies, or earlier against later ones."""
    releases = results.load(RECORDED).releases
    spans = [(half, half) for half in HALVES] if interleaved else list(permutations(HALVES))
    return [
        changes.between(part(a, name, first), part(b, name, second, slower), interleaved, 0.1)
        for (a, b), name, (first, second) in product(
            permutations(releases, 2), releases["installed"].workloads, spans
        )
    ]


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_release_against_itself_is_never_flagged(interleaved):
    found = tries(1.0, interleaved)
    assert len(found) == 48 and not any(c.regressions or c.improvements for c in found)


def test_a_quarter_slower_is_flagged():
    flagged = [bool(change.regressions) for change in tries(1.25, interleaved=True)]
    assert flagged.count(True) == 47  # Of 48.


def measurement(times, yardstick=1.0):
    return Measurement(rounds=[Round(1, 1, [t, 9 * t], [1], [yardstick]) for t in times])


def test_intervals_are_students_and_welchs():
    old, new = measurement([1, 1, 1]), measurement([math.exp(x) for x in (0.1, 0.2, 0.3)])
    half = 4.303 * 0.1 / 3**0.5
    for interleaved in (True, False):
        assert list(map(math.log, ratios.timed(old, new, "time", interleaved))) == pytest.approx(
            [0.2, 0.2 - half, 0.2 + half], abs=1e-4
        )


def test_drift_cancels_within_a_run_and_is_not_flagged_between_runs():
    drifting = [1, 2, 1.5, 3]
    old, new = measurement(drifting), measurement([1.2 * t for t in drifting])
    assert ratios.timed(old, new, "time", True).change(0.1) == 1
    assert ratios.timed(new, old, "time", True).change(0.1) == -1
    assert ratios.timed(old, new, "time", True).change(0.3) == 0
    steady, slow = measurement([1, 1.01, 0.99]), [1.3, 1.31, 1.29]
    assert ratios.timed(steady, measurement(slow), "time", False).change(0.1) == 1
    assert ratios.timed(steady, measurement(slow, yardstick=1.3), "time", False).change(0.1) == 0


def test_one_round_proves_nothing():
    assert ratios.timed(measurement([1]), measurement([5]), "time", True).change(0.1) == 0


@pytest.fixture
def compare(tmp_path, capsys):
    """`compare(edit)` gives the status and the output for two runs, the second of them edited."""

    def run(edit=lambda release: None):
        for label, name in (("installed", "old"), ("installed+", "new")):
            data = json.loads(RECORDED.read_text())
            data |= {"started": name, "releases": {name: data["releases"][label]}}
            if name == "new":
                edit(data["releases"][name])
            (tmp_path / name).write_text(json.dumps(data))
        status = main(["compare", str(tmp_path / "old"), str(tmp_path / "new")])
        return status, capsys.readouterr().out

    return run


def slow_down(*keys):
    def edit(release):
        for times, key in product(release["workloads"][NAME]["rounds"], keys):
            times[key] = [1.25 * seconds for seconds in times[key]]

    return edit


def program(release):
    return release["workloads"][NAME]["program"]


def nudge(name):
    def edit(release):
        program(release)["fingerprints"][name]["numbers"][0] *= 1.01

    return edit


FINDINGS = {
    "nothing": (lambda release: None, 0, "No regression."),
    "slower": (slow_down("laplacian"), 1, f"REGRESSION in {NAME}: time is 1.29x"),
    "memory": (lambda r: program(r).update(temporary_bytes=4 * 10**7), 1, "memory is 2.00x"),
    "result": (nudge("Laplacian"), 1, "the Laplacian changed"),
    "inputs": (nudge("inputs"), 0, "results are not compared"),
    "ops": (lambda r: program(r)["hlo_ops"].update(sort=7), 0, "HLO ops: sort 0 -> 7"),
    "hardware": (lambda r: r["hardware"].update(cores="8"), 0, "different hardware, cores: 2 -> 8"),
    "failure": (lambda r: r["workloads"].update({NAME: {"error": "oops"}}), 1, "now fails: oops"),
    "missing": (lambda r: r["workloads"].pop(NAME), 0, f"{NAME}: in only one"),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_findings(compare, name):
    edit, status, text = FINDINGS[name]
    got, out = compare(edit)
    assert got == status and text in out


def test_a_slower_plain_function_is_pointed_out():
    old, new = (part("installed", NAME, slice(None), slower) for slower in (1, 1.5))
    for times in new.rounds:
        times.plain = [1.5 * seconds for seconds in times.plain]
    assert "plain function's 1.50" in changes.between(old, new, True, 0.1).regressions[0]


def test_one_file_compares_each_release_with_the_one_before(capsys):
    assert main(["compare", str(RECORDED)]) == 0
    assert capsys.readouterr().out.count("## ") == 3
    assert main(["compare", str(RECORDED), "--old", "installed", "--new", "installed+++"]) == 0
    assert capsys.readouterr().out.count("## ") == 1


def written(path, **releases):
    """Each release is one workload of the recording, so many times slower. With None it
    failed, and with 0 no other workload ran either."""

    def release(slower):
        found = part("installed", NAME, slice(None), slower) if slower else Measurement(error="no")
        other = part("installed", "mixed-mlp-100", slice(None))
        return results.Release(workloads={NAME: found} | ({"other": other} if slower != 0 else {}))

    results.save(results.Results(1, "", {x: release(n) for x, n in releases.items()}), path)
    return str(path)


def test_a_failure_in_between_hides_no_regression(tmp_path, capsys):
    assert main(["compare", written(tmp_path / "f", a=1, b=None, c=3)]) == 1
    assert "time is 3.00x" in capsys.readouterr().out.partition("## a -> c")[2]


def test_releases_that_two_files_do_not_share(tmp_path, capsys):
    old = written(tmp_path / "old", a=1, b=1)
    assert main(["compare", old, written(tmp_path / "new", a=1, c=3)]) == 1
    assert main(["compare", old, written(tmp_path / "new", a=1)]) == 0
    assert "b is in one file only" in capsys.readouterr().out


def test_nothing_to_compare_is_no_success(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", written(tmp_path / "f", a=0, b=3)])
    assert "nothing could be compared" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:1000], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace('"format":1', '"format":2'), "has format 2"),
        (lambda text: text.replace('"tracing"', '"t"'), "no benchmark results.*tracing"),
        (lambda text: text.replace('"gradient"', '"g"'), "lacks its times or its fingerprints"),
        (lambda text: "[]", "no benchmark results"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(RECORDED.read_text()))
    with pytest.raises(results.Failure, match=f"bad.json.*{message}"):
        results.load(tmp_path / "bad.json")
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path / "bad.json")])


def test_format_1_opens_whole(tmp_path):
    results.save(results.load(RECORDED), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(RECORDED.read_text())


def test_report_gives_a_table_and_a_plot(tmp_path, capsys):
    assert main(["report", str(RECORDED), "--plot", str(tmp_path / "plot.png")]) == 0
    row = capsys.readouterr().out.splitlines()[3]
    assert [cell.strip() for cell in row.split("|")[1:5]] == [
        NAME,
        "installed+",
        "19.4",
        "1.03 (0.96-1.11)",
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("plot", [None, "run.png", "run", "link.png"])
def test_report_never_overwrites_its_input(tmp_path, capsys, plot):
    (file := tmp_path / "run.png").write_bytes(RECORDED.read_bytes())
    (tmp_path / "link.png").symlink_to(file)
    with pytest.raises(SystemExit):
        main(["report", str(file), *(["--plot", str(tmp_path / plot)] if plot else [])])
    assert "would overwrite" in capsys.readouterr().err
    assert file.read_bytes() == RECORDED.read_bytes()
