"""How many faults, seeded into CS501's real sweep, `lofarfa calibrate` names rightly. Needs LOFARFA_DATA."""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.calibration.seeded import KINDS, seeded_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paths, counts = sorted(Path(os.environ["LOFARFA_DATA"], "cs501").glob("*xst*")), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for _, outcome, score in seeded_runs(paths, Path(folder), options.faults, options.seed):
            counts += score
            shutil.rmtree(outcome.output.parent)
    for kind in KINDS:
        print(f"  {kind:<14} {counts[kind, 'right']} of {counts[kind, 'right'] + counts[kind, 'missed']}")
    right = sum(counts[kind, "right"] for kind in KINDS)
    print(f"named: {right} of {options.faults}   {'met' if right >= 0.95 * options.faults else 'MISSED'}")
    print(f"sound inputs accused: {counts['inputs', 'accused']}")
    print(f"gains over 5 σ and 15° wrong, with weight 1: {counts['gains', 'wrong']}")


if __name__ == "__main__":
    main()
