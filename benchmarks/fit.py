"""The factor fit against one eigendecomposition, the paper's steepest ascent, and scikit-learn.

The real matrices are read from the folder that LOFARFA_DATA names.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import best_times, report
from lofarfa.factor import fit_factors, log_likelihood
from lofarfa.sky import stations
from tests.factor import scenes


def fitter(case: scenes.Case, n_factors: int | None, solver: str = "quasi-newton") -> partial:
    return partial(
        fit_factors, case.covariance, n_factors, mask=case.mask, n_samples=case.n_samples, solver=solver
    )


def against_eigh(case: scenes.Case, name: str) -> None:
    matrix = case.covariance.astype(complex)
    fixed, automatic = fitter(case, 2), fitter(case, None)
    times = best_times(
        fixed, automatic, partial(np.linalg.eigh, matrix), rounds=50 if len(matrix) < 100 else 5
    )
    report(f"{name}, p = {len(matrix)}, 2 factors", times[0], "eigh", times[2], target=0.2)
    report(
        f"{name}, p = {len(matrix)}, chose {automatic().n_factors}", times[1], "eigh", times[2], target=0.2
    )
    copies = max(150_000 // matrix.size, 2)
    stack = np.stack([case.covariance] * copies)
    stacked = partial(fit_factors, stack, mask=case.mask, n_samples=case.n_samples, workers=1)
    ours_s, eigh_s = best_times(stacked, partial(np.linalg.eigh, stack.astype(complex)), rounds=3)
    report(f"{name}, p = {len(matrix)}, in a stack", ours_s / copies, "eigh", eigh_s / copies)
    # Claiming more samples tightens the stopping rule, and leaves the maximum where it is.
    maximum = fixed(n_samples=1000 * case.n_samples).log_likelihood / 1000
    print(f"  {fixed().iterations} steps, to {maximum - fixed().log_likelihood:.2f} below the maximum")


def against_steepest_ascent(cases: list[scenes.Case]) -> None:
    """Both solvers have the same scaling, start and precision, and that shared work is in both times."""
    rows = []
    for case in cases:
        ours, theirs = fitter(case, 2), fitter(case, 2, "steepest-ascent")
        ours_s = best_times(ours, rounds=3)[0]
        ascents = []
        theirs_s = best_times(lambda: ascents.append(theirs()), rounds=2)[0]  # noqa: B023
        rows.append(
            (ours_s, theirs_s, ours().log_likelihood - ascents[0].log_likelihood, ascents[0].iterations)
        )
    table, names = np.array(rows), np.array([case.name[:5] for case in cases])
    report(
        f"all {len(cases)} real matrices, 2 factors",
        table[:, 0].sum(),
        "ascent",
        table[:, 1].sum(),
        target=10,
    )
    for name in dict.fromkeys(names):
        ours_s, theirs_s, gap, steps = table[names == name].T
        print(
            f"  {name}: {theirs_s.sum() / ours_s.sum():.1f} x; ascent takes "
            f"{steps.min():.0f} to {steps.max():.0f} steps; "
            f"our log-likelihood less its is {gap.min():+.2f} to {gap.max():+.2f}"
        )


def against_scikit_learn(p: int, m: int, n_samples: int) -> None:
    """From the samples, so forming the covariance counts. The faster of its two solvers is the peer."""
    from sklearn.decomposition import FactorAnalysis

    rng = np.random.default_rng(p)
    samples = rng.standard_normal((n_samples, m)) @ rng.standard_normal((m, p))
    samples += rng.standard_normal((n_samples, p)) * rng.uniform(0.5, 2, p)

    def ours():
        return fit_factors(np.cov(samples.T, bias=True), m, n_samples=n_samples)

    peers = [FactorAnalysis(m, svd_method=method) for method in ("randomized", "lapack")]
    ours_s, *theirs_s = best_times(ours, *(partial(peer.fit, samples) for peer in peers), rounds=3)
    report(
        f"real classical, p = {p}, m = {m}, N = {n_samples}", ours_s, "scikit-learn", min(theirs_s), target=2
    )
    peer = peers[np.argmin(theirs_s)]
    theirs = log_likelihood(
        np.cov(samples.T, bias=True), peer.components_.T, np.diag(peer.noise_variance_), n_samples
    )
    print(f"  our log-likelihood less its is {ours().log_likelihood - theirs:+.2f}")


def main() -> None:
    for array in (
        stations.station_array("CS002", "LBA_OUTER"),
        stations.station_array("DE603", "LBA_INNER"),
        stations.superterp_array(6),
    ):
        against_eigh(scenes.simulated(array, 58e6, gain_spread=1), f"simulated {array.name}, 58 MHz")
    if root := os.environ.get("LOFARFA_DATA"):
        cases = [case for name in scenes.ANTENNA_SETS for case in scenes.station_cases(Path(root) / name)]
        for name in ("cs501", "se607"):
            near = min(
                (case for case in cases if name in case.name), key=lambda case: abs(case.frequency_hz - 58e6)
            )
            against_eigh(near, f"real {name.upper()}, {near.frequency_hz / 1e6:.0f} MHz")
        against_steepest_ascent(cases)
    else:
        print("LOFARFA_DATA is not set, so the real matrices are left out")
    for size in ((10, 2, 1000), (48, 3, 10_000), (200, 10, 2000), (500, 5, 1000)):
        against_scikit_learn(*size)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
