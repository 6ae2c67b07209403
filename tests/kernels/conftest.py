"""On a GPU these tests run the compiled kernels, and anywhere else Triton's interpreter."""

from dataclasses import dataclass, field

import jax
import pytest

pytest.importorskip("triton")

from sparselap.kernels.runtime import choice
from sparselap.kernels.runtime.chips import Chip
from sparselap.kernels.runtime.interpret import is_interpreted
from sparselap.kernels.runtime.launch import Launch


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
def tf32(monkeypatch):
    """Every region runs its kernel, although a GPU's trial would find such small ones slower. The
    interpreter rounds as tensor cores do."""
    state = Forced()

    def launches(candidate):
        source = candidate.source
        for i in range(len(source.tilings)):
            number = (state.tiling + i) % len(source.tilings)
            if is_interpreted():
                yield Launch(source, source.tilings[number], candidate.batched, None)
            chip = Chip.of(choice.gpu())
            launch = candidate.launch(number, chip)
            if not chip.why_unusable(launch, spilling=True):
                yield launch

    def choose(candidate, *_):
        state.names.append(candidate.source.kind)
        return next(launches(candidate))

    monkeypatch.setattr(choice, "choose", choose)
    return state


@pytest.fixture
def forced(tf32):
    """The same at the highest precision, at which a GPU meets the tolerances of a CPU."""
    with jax.default_matmul_precision("highest"):
        yield tf32
