"""A cached environment for each JAX release, and the source of sparselap that runs in it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.regression.results import Failure

ROOT = Path(__file__).parents[2]
SPEC = re.compile(r"(installed|latest|\d+\.\d+[\w.]*)(?:@([^-].*))?")
# Tried in this order, so that the releases share one Python where they can.
_PYTHONS = ("3.12", "3.13", "3.14", "3.15", "3.11")


class Environment(NamedTuple):
    label: str
    python: Path
    source: Path  # The folder that holds the package `sparselap`.
    commit: str


def prepare(spec: str, cache: Path, cuda: str | None, packages: Sequence[str]) -> Environment:
    """`spec` is such as `0.8.3`, `0.8`, `latest` or `installed`, with an optional `@REF`."""
    release, at, ref = spec.partition("@")
    source, commit = _checked_out(ref, cache) if ref else (ROOT, _working_commit())
    if release == "installed":
        return Environment(spec, Path(sys.executable), source, commit)
    version = _exact(release)
    wanted = [f"jax[cuda{cuda}]=={version}" if cuda else f"jax=={version}", *sorted(packages)]
    folder = cache / f"jax-{version}-{hashlib.sha256(str(wanted).encode()).hexdigest()[:8]}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        minor = _supported_python(version)
        # pyenv hides each Python that is not selected.
        _uv("venv", "--clear", "--python", minor, folder, PYENV_VERSION=minor)
    # This is instant when all is there, and completes an install that was interrupted.
    _uv("pip", "install", "--python", python, "-r", source / "pyproject.toml", *wanted)
    return Environment(version + at + ref, python, source, commit)


def _exact(release: str) -> str:
    if release.count(".") > 1:
        return release
    wanted = "jax" if release == "latest" else f"jax=={release}.*"
    # For a Python of the far future, so that no release is passed over as too new.
    return _resolved(wanted, "3.99", "--no-deps").strip().removeprefix("jax==")


def _supported_python(version: str) -> str:
    first, *others = _PYTHONS
    try:
        _resolved(f"jax=={version}", first, "--only-binary", "jaxlib")
        return first
    except Failure:
        for minor in others:
            with suppress(Failure):
                _resolved(f"jax=={version}", minor, "--only-binary", "jaxlib")
                return minor
        raise


def _resolved(requirement: str, python: str, *options: str) -> str:
    plain = "--no-header", "--no-annotate", "--python-version", python
    return _uv("pip", "compile", "-", *plain, *options, given=requirement)


def _uv(*args: str | Path, given: str = "", **variables: str) -> str:
    command = [sys.executable, "-m", "uv", "--quiet", "--color", "never", *args]
    return _output("does not install", command, given, variables)


def _git(*args: str, **variables: str) -> str:
    return _output("git failed", ["git", "-C", ROOT, *args], "", variables).strip()


def _output(
    failed: str, command: Sequence[str | Path], given: str, variables: dict[str, str]
) -> str:
    done = subprocess.run(
        command, input=given, capture_output=True, text=True, env=os.environ | variables
    )
    if done.returncode:
        raise Failure(f"{failed}: {' '.join(done.stderr.split()).removeprefix('error: ')}")
    return done.stdout


def _working_commit() -> str:
    with suppress(Failure, OSError):  # A source archive has no history.
        return _git("describe", "--always", "--dirty", "--exclude=*")
    return "unknown"


def _checked_out(ref: str, cache: Path) -> tuple[Path, str]:
    commit = _git("rev-parse", "--short", "--verify", f"{ref}^{{commit}}")
    folder, archive = cache / f"source-{commit}", cache / f"source-{commit}.zip"
    cache.mkdir(parents=True, exist_ok=True)
    _git("archive", "--output", str(archive), commit, "sparselap", "pyproject.toml")
    shutil.unpack_archive(archive, folder)
    return folder, commit
