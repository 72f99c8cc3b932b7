"""Whether the gains' stated errors hold beside interferers that switch on and off."""

import argparse
from collections import Counter
from contextlib import suppress

from lofarfa.errors import InputError
from tests.calibration.interfered import KINDS, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000, help="of the first observation")
    options = parser.parse_args()
    for kind in KINDS:
        counts: Counter[str] = Counter()
        for seed in range(options.seed, options.seed + options.observations):
            with suppress(InputError):  # more factors than the baselines leave room for
                counts += score(kind, seed)
        print(
            f"{kind}: {counts['wrong']} of {counts['gains']} gains with weight 1 are over 5 σ and 15° wrong; "
            f"true over stated error {(counts['chi-squared'] / counts['gains']) ** 0.5:.2f}"
        )


if __name__ == "__main__":
    main()
