"""The factor fit against one eigendecomposition, the paper's steepest ascent, and scikit-learn.

The real matrices are read from the folder that LOFARFA_DATA names.
"""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import best_times, report
from lofarfa.factor import fit_factors, log_likelihood
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.simulation import Scene
from tests.factor import scenes


def fitter(case: scenes.Case, n_factors: int | None, solver: str = "quasi-newton") -> partial:
    return partial(
        fit_factors, case.covariance, n_factors, mask=case.mask, n_samples=case.n_samples, solver=solver
    )


class Stack(NamedTuple):
    covariance: np.ndarray  # (..., p, p)
    mask: np.ndarray
    n_samples: np.ndarray | float


def shortfalls(fit: partial, n_factors: int | None) -> np.ndarray:
    """Claiming more samples tightens the stopping rule, and leaves the maximum where it is."""
    found, maximum = fit(n_factors), fit(n_factors, n_samples=1000 * fit.keywords["n_samples"])
    return (maximum.log_likelihood / 1000 - found.log_likelihood)[found.n_factors == maximum.n_factors]


def against_eigh(stack: Stack, name: str, target: float | None) -> None:
    """Both on one core. `target` is the greatest cost that is wanted, with the number of factors given."""
    covariance, mask, n_samples = stack
    count, p = covariance[..., 0, 0].size, covariance.shape[-1]
    fit = partial(fit_factors, covariance, mask=mask, n_samples=n_samples, workers=1)
    eigh = partial(np.linalg.eigh, np.nan_to_num(covariance))
    *times_s, eigh_s = best_times(partial(fit, 2), fit, eigh, rounds=5 if count > 1 else 30)
    for n_factors, ours_s in zip((2, None), times_s, strict=True):
        found, shortfall = fit(n_factors), shortfalls(fit, n_factors).max(initial=0)
        case = f"{name}, {count} × {p}, {'2 factors' if n_factors else 'chosen'}"
        report(case, ours_s / count, "eigh", eigh_s / count, target=n_factors and target and 1 / target)
        print(f"  {np.mean(found.iterations):.1f} rounds, to at most {shortfall:.2f} below the maximum")


def simulated(
    array: AntennaArray, count: int, step_s: float, integration_s: float, hz: float = 58e6, later_s: float = 0
) -> Stack:
    """Both hands, in single precision as files hold them."""
    times_s = frames.parse_time("2020-11-11T17:00:00") + later_s + step_s * (np.arange(count) - count // 2)
    block = Scene(array=array, gain_spread=1).observe(times_s, hz, integration_s)
    covariance = block.covariance[:, 0, :2].astype(np.complex64)
    return Stack(covariance, choose_mask(array.enu_m, hz)[0], block.n_samples[0, 0])


def stacked(cases: list[scenes.Case]) -> Stack:
    return Stack(*(np.array([getattr(case, name) for case in cases]) for name in Stack._fields))


def unrelated(stack: Stack) -> Stack:
    """With other gains for each matrix, so that no fit can start from another."""
    gains = np.exp(2j * np.pi * np.random.default_rng(0).random(stack.covariance.shape[:-1]))
    turns = (gains[..., :, None] * gains[..., None, :].conj()).astype(stack.covariance.dtype)
    return stack._replace(covariance=stack.covariance * turns)


def simulated_against_eigh() -> None:
    for array, count in (
        (stations.station_array("CS002", "LBA_OUTER"), 100),
        (stations.station_array("DE603", "LBA_INNER"), 56),
        (stations.superterp_array(6), 6),
        (stations.superterp_array(12), 2),
    ):
        cold = unrelated(simulated(array, count, 3600 / count, 10))
        against_eigh(cold._replace(covariance=cold.covariance[0, 0]), f"{array.name}, alone", None)
        against_eigh(cold, f"{array.name}, cold", 2)
        for step_s in (1, 10):
            against_eigh(simulated(array, count, step_s, step_s), f"{array.name}, every {step_s} s", 1.2)


def population(count: int = 60) -> None:
    """Short series of any station, frequency and sidereal time, with the order chosen."""
    rng, costs, gaps = np.random.default_rng(1), [], []
    for name in rng.choice(["CS004", "CS301", "RS205", "RS406", "DE604", "DE609", "PL611", "LV614"], count):
        array = stations.station_array(name, "LBA_OUTER" if name[1] == "S" else "LBA_INNER")
        step_s = rng.choice([1, 10])
        stack = simulated(array, 16, step_s, step_s, rng.uniform(35e6, 78e6), rng.uniform(0, 86400))
        fit = partial(fit_factors, stack.covariance, mask=stack.mask, n_samples=stack.n_samples, workers=1)
        costs.append(np.divide(*best_times(fit, partial(np.linalg.eigh, stack.covariance), rounds=2)))
        gaps.extend(shortfalls(fit, None))
    print(
        f"{count} series of 32 matrices: the median cost is {np.median(costs):.1f} x eigh, the mean "
        f"{np.mean(costs):.1f} and the greatest {max(costs):.0f}. {np.sum(np.array(gaps) > 0.5)} of "
        f"{len(gaps)} fits end more than 0.5 below the maximum, and the worst {max(gaps):.2f}"
    )


def real_against_eigh(root: Path) -> None:
    """CS501 has 27 subbands of ten seconds. The 96 antennas of SE607 and IE613 have no time series."""
    for name, copies in (("cs501", 2), ("se607", 14), ("ie613", 1)):
        cases = list(scenes.station_cases(root / name))
        against_eigh(unrelated(stacked(cases * copies)), f"real {name.upper()}, cold", 2)
    against_eigh(stacked(list(scenes.station_cases(root / "cs501", 1))), "real CS501, every 1 s", 1.2)


def against_steepest_ascent(cases: list[scenes.Case]) -> None:
    """One matrix a call. Both solvers have the same scaling and start, and that work is in both times."""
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
    simulated_against_eigh()
    population()
    if root := os.environ.get("LOFARFA_DATA"):
        real_against_eigh(Path(root))
        against_steepest_ascent(
            [case for name in scenes.ANTENNA_SETS for case in scenes.station_cases(Path(root) / name)]
        )
    else:
        print("LOFARFA_DATA is not set, so the real matrices are left out")
    for size in ((10, 2, 1000), (48, 3, 10_000), (200, 10, 2000), (500, 5, 1000)):
        against_scikit_learn(*size)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
