"""How many faults, seeded into CS501's real sweep, `lofarfa calibrate` names rightly. Needs LOFARFA_DATA."""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.calibration.results import faults_by_rcu
from tests.calibration.seeded import KINDS, hardest_runs, seeded_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hardest", action="store_true", help="the moves that Cas A and Cyg A cannot show")
    options = parser.parse_args()
    paths, counts = sorted(Path(os.environ["LOFARFA_DATA"], "cs501").glob("*xst*")), Counter()
    with tempfile.TemporaryDirectory() as folder:
        runs = (
            hardest_runs(paths, Path(folder), options.seed)
            if options.hardest
            else seeded_runs(paths, Path(folder), options.faults, options.seed)
        )
        for station, outcome, score in runs:
            counts += score
            if any(verdict != "right" for _, verdict in +score):
                print(f"put in: {station.expected}\nfound: {faults_by_rcu(outcome.output)}")
            shutil.rmtree(outcome.output.parent)
    totals = {kind: counts[kind, "right"] + counts[kind, "missed"] for kind in KINDS}
    for kind in filter(totals.get, KINDS):
        print(f"  {kind:<14} {counts[kind, 'right']} of {totals[kind]}")
    right, total = sum(counts[kind, "right"] for kind in KINDS), sum(totals.values())
    print(f"named: {right} of {total}   {'met' if right >= 0.95 * total else 'MISSED'}")
    print(f"sound inputs accused: {counts['inputs', 'accused']}")
    print(f"gains over 5 σ and 15° wrong, with weight 1: {counts['gains', 'wrong']}")


if __name__ == "__main__":
    main()
