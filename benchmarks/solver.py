"""The accuracy of single gain solutions: against the observatory's tables, and with 1% of wild samples.

It needs LOFARFA_DATA. The wild samples go into one slot, where no other integration can stand in for them.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lofarfa
from lofarfa.calibration.blocks import solve
from lofarfa.calibration.records import usable_gains
from lofarfa.sky.averaging import average
from lofarfa.sky.block import Block
from tests.calibration.results import phase_errors_deg, table_gains
from tests.calibration.test_outliers import with_wild_samples

TRIALS = 20
#: The files, the subband and the folder of their table (CS501's is eight years old), and their options.
OBSERVATIONS: tuple[tuple[str, int, str, dict[str, Any]], ...] = (
    ("rs509/*xst.dat", 350, "rs509", {"station": "RS509", "antenna_set": "LBA_SPARSE_EVEN"}),
    ("se607/*xst.dat", 307, "se607", {"station": "SE607", "subband": 307}),
    ("ie613/*sb210*", 210, "ie613", {"station": "IE613"}),
    ("ie613*/*sb101*", 101, "ie613_hba", {"station": "IE613", "mode": 5, "dipoles": "generic"}),
    ("cs501/*sb??0.dat", 0, "", {"station": "CS501"}),
)


def solved(block: Block) -> NDArray:
    return solve(average(block, 10)).records[0, 0]


def moves_deg(block: Block, clean: NDArray) -> Iterator[float]:
    """Root mean squares over the inputs. The wild samples reach 31 and 1e30 times the noise, by turns."""
    sigma = np.nanmedian(block.covariance[0, 0, 0].diagonal().real) / np.sqrt(block.n_samples.item())
    for seed in range(TRIALS):
        spoilt = with_wild_samples(block.covariance, sigma, (31, 1e30)[seed % 2], seed)[0]
        gains = usable_gains(solved(replace(block, covariance=spoilt)))
        yield float(np.sqrt(np.nanmean(phase_errors_deg(gains, usable_gains(clean)) ** 2)))


def main() -> None:
    data, from_tables = Path(os.environ["LOFARFA_DATA"]), []
    for pattern, subband, folder, options in OBSERVATIONS:
        for path in sorted(data.glob(pattern)):
            block = next(lofarfa.read(path, **options))
            if folder:
                table = table_gains(next((data / folder).glob("CalTable*")), block.array)[subband]
                from_tables += list(
                    np.nanmedian(phase_errors_deg(usable_gains(solved(block)), table), axis=1)
                )
            clean = solved(slot := block.at(slice(1)))
            moves = np.array(list(moves_deg(slot, clean)))
            print(
                f"{path.name:<40} stated error {np.degrees(clean['error'].mean()):4.1f}°, "
                f"moved by {np.sqrt(np.mean(moves**2)):.2f}° r.m.s., at most {moves.max():.2f}°"
            )
    print(f"against the tables: {np.mean(from_tables):.2f}°, the mean of {len(from_tables)} medians")


if __name__ == "__main__":
    main()
