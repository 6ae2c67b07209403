"""On a GPU these tests run the compiled kernels, and anywhere else Triton's interpreter."""

from dataclasses import dataclass, field

import jax
import pytest

pytest.importorskip("triton")

from sparselap.kernels import trial
from sparselap.kernels.build import build, is_interpreted
from sparselap.kernels.launch import Launch


@dataclass
class Forced:
    tiling: int = 0
    names: list = field(default_factory=list)


@pytest.fixture(autouse=True)
def _float32():
    """Integers are then 32 bits wide, as they are for users. The reference turns float64 on."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def forced(monkeypatch):
    """Every region runs its kernel, although a GPU's trial would find such small ones slower."""
    state = Forced()

    def choose(candidate, platform, walkers):
        source, mapped = candidate.source, candidate.mapped
        state.names.append(source.name.removeprefix("sparselap_"))
        first = state.tiling % len(source.tilings)
        tilings = source.tilings[first:] + source.tilings[:first]
        if is_interpreted():
            return Launch(source, tilings[0], mapped, None)
        capability = trial.capability_of(trial.gpu())
        launches = (
            Launch(source, t, mapped, build(source, t, mapped, capability)) for t in tilings
        )
        return next(launch for launch in launches if launch.built.fits)

    monkeypatch.setattr(trial, "choose", choose)
    with jax.default_matmul_precision("highest"):  # So that a GPU meets the same tolerances.
        yield state
