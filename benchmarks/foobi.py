"""FOOBI against its literal form, the cumulant against a plain matrix product, and the accuracy tables.

python -m benchmarks.foobi              speed
python -m benchmarks.foobi --accuracy   errors over 100 runs of each experiment, and the telescope scene
"""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.timing import best_times, report
from lofarfa.cumulant import foobi, foobi_from_cumulant, mixing_error, quadricovariance
from lofarfa.cumulant.experiments import noisy_cumulant, qam_mixture, random_mixing
from tests.cumulant import cases
from tests.cumulant.literal import literal_foobi


def speed() -> None:
    random = np.random.default_rng(0)
    mixing = random_mixing(18, 25, random)
    tensor = noisy_cumulant(mixing, 30, random).tensor()
    ours = partial(foobi_from_cumulant, tensor, 25)
    literal = []
    ours_s = best_times(ours)[0]
    literal_s = best_times(lambda: literal.append(literal_foobi(tensor, 25)), rounds=2)[0]
    ours_s = min(ours_s, *best_times(ours))
    report("FOOBI from the cumulant, J = 18, R = 25", ours_s, "explicit P", literal_s, target=100)
    print(f"  the two mixing matrices differ by {mixing_error(literal[0], ours().mixing):.1e}")

    left, right = random.standard_normal((2, 1500, 1500))
    for n_sensors, n_samples in ((12, 100_000), (18, 20_000), (32, 20_000), (48, 20_000)):
        samples = qam_mixture(random_mixing(n_sensors, 6, random), n_samples, 10, random)
        rounds = 9 if n_sensors < 20 else 3
        (product_s,) = best_times(lambda: left @ right, rounds=rounds)
        time.sleep(0.3)  # BLAS's threads spin for a while after a product, and would take our cores
        (ours_s,) = best_times(partial(quadricovariance, samples), rounds=rounds)
        rate = 2 * len(left) ** 3 / product_s
        # Only one triangle of the symmetric product is credited: N D² operations, not 2 N D².
        case = f"cumulant, J = {n_sensors}, N = {n_samples}"
        report(case, ours_s, f"at {rate / 1e9:.0f} GFlop/s", n_samples * n_sensors**4 / rate, target=0.5)

    samples = cases.scene(48, 0, 3, seed=0).samples
    print(
        f"foobi, 48 antennas, N = 100000, 6 sources: {best_times(partial(foobi, samples), rounds=3)[0]:.2f} s"
    )


def accuracy() -> None:
    for (n_sensors, n_sources, method), limits in cases.CIRCLE_LIMITS.items():
        for snr_db, limit in limits.items():
            error = cases.circle_error(n_sensors, n_sources, method, snr_db, n_runs=100)
            print(
                f"J = {n_sensors}, R = {n_sources}, {method.__name__}, {snr_db} dB:",
                f"{error:.3f} (limit {limit})",
            )
    for snr_db, limit in cases.CUMULANT_LIMITS.items():
        print(
            f"J = 18, R = 25, {snr_db} dB: {cases.cumulant_error(snr_db, n_runs=30):.5f} (limit {limit:.5f})"
        )
    for row in cases.SCENES:
        errors, reliable = cases.scene_outcomes(*row, n_runs=10 if row[0] > 8 else 40)
        print(
            "{} antennas, {} ± {} dB:".format(*row),
            f"median error {np.median(errors):.3f}, {reliable.mean():.0%} reliable,",
            f"worst of those {errors[reliable].max(initial=0):.3f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--accuracy", action="store_true")
    accuracy() if parser.parse_args().accuracy else speed()
