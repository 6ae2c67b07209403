"""`MCState.expect` of the kinetic energy, with NetKet's operator and with sparselap's."""

import jax
import netket as nk

from benchmarks.floor import fastest
from sparselap.netket import KineticEnergy

SAMPLES = 64


def main() -> None:
    print(f"netket {nk.__version__}, jax {jax.__version__}, {SAMPLES} samples, float64")
    print("| model | particles | sparselap ms | NetKet ms | speed-up |\n|---|--:|--:|--:|--:|")
    for count in (8, 24):
        box = nk.experimental.geometry.Cell(d=3, L=5.0, pbc=True)
        hilbert = nk.experimental.hilbert.Particle(N=count, geometry=box)
        sampler = nk.sampler.MetropolisGaussian(hilbert, sigma=0.1, n_chains=16, sweep_size=4)
        for model in (
            nk.models.DeepSetRelDistance(hilbert, 3, 2, (32, 32, 32), (32, 1), cusp_exponent=5),
            nk.models.MLP(hidden_dims=(128, 128), param_dtype=float),
        ):
            state = nk.vqs.MCState(sampler, model, n_samples=SAMPLES, seed=0)
            operators = KineticEnergy(hilbert, 1.0), nk.operator.KineticEnergy(hilbert, 1.0)
            means = [state.expect(operator).mean for operator in operators]
            if not abs(means[0] / means[1] - 1) < 1e-8:
                raise SystemExit(f"the operators disagree: {means}")
            ours, theirs = (fastest(state.expect, operator) for operator in operators)
            print(
                f"| {type(model).__name__} | {count} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} "
                f"| {theirs / ours:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
