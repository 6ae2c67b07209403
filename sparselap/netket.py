"""This module computes NetKet's kinetic energy by a forward Laplacian. It needs NetKet."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import netket
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Inexact, PyTree, Real
from netket.utils import struct

from sparselap.frontend import arguments
from sparselap.transforms import kinetic_energy

__all__ = ["KineticEnergy"]


class KineticEnergy(netket.operator.KineticEnergy):
    """This operator replaces `netket.operator.KineticEnergy`, and builds no Hessian.

    Models may be real or complex. The `chunk_size` of an `MCState` counts samples, and that of this
    operator counts input directions; they combine.

    Args:
        hilbert: The space of the particles' positions.
        mass: One mass for all particles, one for each, or one for each coordinate. Masses are real
            and positive, although NetKet's own operator also takes complex ones.
        dtype: The type of the masses.
        **options: `sparsity_threshold` and the other tuning options of `kinetic_energy`.
    """

    _options: tuple[tuple[str, Hashable], ...] = struct.static_field()

    def __init__(
        self,
        hilbert: netket.hilbert.AbstractHilbert,
        mass: Real[ArrayLike, " *masses"] | Sequence[float],
        dtype: DTypeLike | None = None,
        **options: Hashable,
    ) -> None:
        self._options = tuple(sorted(options.items()))
        super().__init__(hilbert, _per_coordinate(np.asarray(mass), hilbert), dtype)
        self._energy(np.sum)  # Bad masses and options fail here, and not inside NetKet's `jit`.

    @property
    def _attrs(self) -> tuple[Hashable, ...]:
        """Return what NetKet compares and hashes. The thresholds 1 and 1.0 differ only in type."""
        return *super()._attrs, *((name, type(x), x) for name, x in self._options)

    def _energy(self, log_psi: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """Transform `log_psi` to return the kinetic energy, with this operator's options."""
        options: dict[str, Any] = dict(self._options)
        return kinetic_energy(log_psi, self.mass.real, argnums=0, has_aux=False, **options)

    def _expect_kernel(
        self,
        logpsi: Callable[[PyTree, Array], Array],
        params: PyTree,
        x: Float[Array, "batch coordinates"],
    ) -> Inexact[Array, " batch"]:
        """Return the local kinetic energy of each sample. NetKet calls this hook."""
        return jax.vmap(self._energy(lambda one: logpsi(params, one).reshape(())))(x)


def _per_coordinate(mass: np.ndarray, hilbert: netket.hilbert.AbstractHilbert) -> np.ndarray:
    """Check the masses, and repeat any that are given per particle for each coordinate."""
    if mass.imag.any():
        raise arguments.error(
            ValueError, f"mass={mass} is complex. Pass real masses, or use NetKet's own operator."
        )
    if mass.shape in ((), (1,), (hilbert.size,)):
        return mass
    if mass.shape == (hilbert.n_particles,):
        return np.repeat(mass, hilbert.size // hilbert.n_particles)
    raise arguments.error(
        ValueError,
        f"`mass` has shape {mass.shape}. Pass one mass, one for each of the {hilbert.n_particles} "
        f"particles, or one for each of the {hilbert.size} coordinates.",
    )
