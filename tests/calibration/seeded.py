"""Faults of every kind, put into CS501's real sweep, and the score of what `calibrate` makes of them."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import combinations

import numpy as np
from astropy.table import Table

import lofarfa
from lofarfa.sky import stations
from tests.calibration.results import faults_by_rcu, h5parm_errors, h5parm_gains, phase_errors_deg

CS501 = stations.station_array("CS501", "LBA_OUTER")
OF_INPUTS = (
    "dead",
    "only noise",
    "swapped",
    "weak",
    "noisy",
    "oscillating",
    "reversed",
    "exchanged",
    "misplaced",
)
#: These show only against a previous table.
CHANGES = ("delay changed", "subrack", "board", "gradient")
KINDS = (*OF_INPUTS, *CHANGES, "clock")
SWAPPED = {24: "swapped", 25: "swapped"}  # as the station really was


def read_sweep(paths):
    """The start, frequency and mean (RCU, RCU) matrix of each file."""
    return [
        (
            datetime.strptime(path.name[:15], "%Y%m%d_%H%M%S"),
            int(path.stem[-3:]),
            np.fromfile(path, complex).reshape(-1, 96, 96).mean(axis=0),
        )
        for path in paths
    ]


@dataclass
class Station:
    """A station that is being spoiled. `expected` holds each fault's kind, and its statuses or its note."""

    random: np.random.Generator
    order: np.ndarray = field(default_factory=lambda: np.arange(96))
    gains: np.ndarray = field(default_factory=lambda: np.ones(96, complex))
    delays_s: np.ndarray = field(default_factory=lambda: np.zeros(96))
    noise: np.ndarray = field(default_factory=lambda: np.zeros((512, 96)))
    moved_m: np.ndarray = field(default_factory=lambda: np.zeros((48, 3)))
    late_s: float = 0.0
    expected: list = field(default_factory=list)
    taken: set = field(default_factory=lambda: {12})

    def _antenna(self):
        antenna = int(self.random.choice(sorted(set(range(48)) - self.taken)))
        self.taken.add(antenna)
        return antenna

    def _either_sign(self, low, high):
        return self.random.choice([-1, 1]) * self.random.uniform(low, high)

    def add(self, kind):
        uniform, antenna = self.random.uniform, self._antenna()
        rcus, status = [2 * antenna + int(self.random.integers(2))], kind
        both, heading = [2 * antenna, 2 * antenna + 1], uniform(0, 2 * np.pi)
        toward = np.array([np.sin(heading), np.cos(heading), 0])
        if kind in ("dead", "only noise"):
            self.gains[rcus], status = 0, "dead"
            self.noise[:, rcus] = uniform(0.1, 1.5) * (kind != "dead")
        elif kind in ("swapped", "exchanged"):
            other = 2 * self._antenna()
            rcus = both if kind == "swapped" else [*both, other, other + 1]
            self.order[rcus] = np.roll(rcus, len(rcus) // 2)
        elif kind in ("weak", "reversed"):
            self.gains[rcus] *= -1 if kind == "reversed" else np.sqrt(uniform(0.06, 0.2))
        elif kind in ("noisy", "oscillating"):
            first = 0 if kind == "noisy" else int(uniform(280, 390))
            self.noise[first : 512 if kind == "noisy" else first + 20, rcus] = uniform(5, 40)
        elif kind == "misplaced":
            self.moved_m[antenna], rcus = uniform(1, 5) * toward, both
        elif kind == "delay changed":
            self.delays_s[rcus] += self._either_sign(1.5e-9, 30e-9)
        elif kind in ("subrack", "board"):
            size = 32 if kind == "subrack" else 8
            number = int(self.random.choice([n for n in range(96 // size) if size == 32 or n != 3]))
            self.delays_s[number * size : (number + 1) * size] += self._either_sign(1.2e-9, 6e-9)
            self.taken |= set(range(4 * number, 4 * number + 4)) if size == 8 else set()
            rcus, status = [], f"{kind} {number} "
        elif kind == "gradient":
            self.delays_s += (CS501.enu_m @ toward * np.radians(uniform(0.5, 3)) / 299792458).repeat(2)
            rcus, status = [], "phase gradient"
        else:
            self.late_s, rcus, status = round(self._either_sign(120, 600)), [], "the clock is about"
        self.expected.append((kind, dict.fromkeys(rcus, status) or status))

    def move_unseen(self, antenna, east_m):
        """Due east, which during the sweep changes the paths from Cas A and from Cyg A alike."""
        self.moved_m[antenna] = east_m * np.array([1, 0.03, 0])
        self.expected.append(("misplaced", dict.fromkeys([2 * antenna, 2 * antenna + 1], "misplaced")))

    def exchange(self, rcus, others):
        self.order[[*rcus, *others]] = [*others, *rcus]
        self.expected.append(("exchanged", dict.fromkeys([*rcus, *others], "exchanged")))

    def true_gains(self, subband):
        """(RCU,) those that were put in."""
        return self.gains * np.exp(2j * np.pi * self.delays_s * subband * 195312.5)

    def write(self, sweep, folder):
        """Files in folder/in. Returns the options that they need."""
        (folder / "in").mkdir(parents=True)
        for start, subband, matrix in sweep:
            gains, power = self.true_gains(subband), matrix.diagonal().real
            # The noise that an input adds also scatters its correlations.
            own, added = np.abs(gains) ** 2 * power[self.order], self.noise[subband] * power
            excess = (np.outer(own + added, own + added) - np.outer(own, own)).clip(0) / (2 * 10 * 195312.5)
            scatter = np.triu(np.sqrt(excess) * self.random.normal(size=(96, 192)).view(complex), 1)
            spoilt = matrix[self.order][:, self.order] * np.outer(gains, gains.conj()) + np.diag(added)
            name = f"{start + timedelta(seconds=self.late_s):%Y%m%d_%H%M%S}_mode_1_xst_sb{subband}.dat"
            (spoilt + scatter + scatter.conj().T).tofile(folder / "in" / name)
        options = {"station": "CS501", "integration": 10, "plot": False, "workers": 1}
        if self.moved_m.any():
            listed_m = CS501.itrf_m - self.moved_m @ CS501.itrf_to_enu
            Table(listed_m, names=["x", "y", "z"]).write(folder / "positions.csv")
            options["positions"] = str(folder / "positions.csv")
        return options

    def calibrate(self, sweep, folder, previous):
        options = self.write(sweep, folder)
        return lofarfa.calibrate(folder / "in", folder / "out", caltable=previous, quiet=True, **options)


def score(station, outcome, subbands, clean_gains):
    """Faults of each kind that were named "right" or "missed"; inputs "accused"; and gains "wrong"."""
    found, notes = faults_by_rcu(outcome.output), " ".join(outcome.notes + outcome.failures)
    counts, innocent = Counter(), {rcu: fault for rcu, fault in found.items() if rcu not in SWAPPED}
    for kind, expected in station.expected:
        if isinstance(expected, str):
            right = expected in notes and not (
                kind in ("gradient", "clock") and any(outcome.output.glob("CalTable*"))
            )
        else:
            right = all(innocent.pop(rcu, None) == status for rcu, status in list(expected.items()))
            innocent = {rcu: fault for rcu, fault in innocent.items() if rcu not in expected}
        counts[kind, "right" if right else "missed"] += 1
    counts["inputs", "accused"] += len(innocent)

    gains, errors_deg = h5parm_gains(outcome.output)[0], h5parm_errors(outcome.output)[0]
    sources = station.order[CS501.rcus.T]
    by_rcu = np.empty((len(subbands), 96), complex)
    by_rcu[:, CS501.rcus.T] = clean_gains
    truth = (
        by_rcu[:, sources] * np.array([station.true_gains(subband) for subband in subbands])[:, CS501.rcus.T]
    )
    offsets_deg = phase_errors_deg(gains, truth)
    # No gain is right for an input that sees no sky, another feed's, or the sky from elsewhere.
    void = (sources != CS501.rcus.T) | (station.gains[CS501.rcus.T] == 0) | station.moved_m.any(axis=1)
    counts["gains", "wrong"] += int(
        ((offsets_deg > np.maximum(15, 5 * errors_deg)) | (void & np.isfinite(gains))).sum()
    )
    return counts


def _trial(paths, folder, random):
    """A function that calibrates a spoiled station and scores it against the sweep as it is."""
    sweep = read_sweep(paths)
    subbands = [subband for _, subband, _ in sweep]
    clean = Station(random).calibrate(sweep, folder / "clean", None).output
    table, clean_gains = next(clean.glob("CalTable*")), h5parm_gains(clean)[0]

    def run(station, number, with_table):
        outcome = station.calibrate(sweep, folder / str(number), table if with_table else None)
        return station, outcome, score(station, outcome, subbands, clean_gains)

    return run


def hardest_runs(paths, folder, seed=0):
    """As `seeded_runs`, for the faults of position that Cas A and Cyg A cannot show.

    Every antenna is moved along their fringes, by so much that the Sun's phase comes round too. Each run
    also exchanges two antennas that share a fringe, or one feed of each.
    """
    run = _trial(paths, folder, random := np.random.default_rng(seed))
    across_m = CS501.enu_m @ [-0.03, 1, 0]
    pairs = sorted(combinations(np.delete(np.arange(48), 12), 2), key=lambda pair: np.ptp(across_m[[*pair]]))
    for number, moved in enumerate(np.array_split(random.permutation(np.delete(np.arange(48), 12)), 16)):
        station = Station(random)
        for antenna in moved.tolist():
            station.move_unseen(antenna, random.choice([-1, 1]) * random.uniform(3.5, 4.7))
        pairs.remove(pair := next(pair for pair in pairs if not np.isin(pair, moved).any()))
        station.exchange(*CS501.rcus[[*pair], : 1 if number % 4 == 2 else 2].tolist())
        yield run(station, number, number % 2)


def seeded_runs(paths, folder, n_faults, seed=0):
    """Each station, its outcome and its score, for runs with up to four faults. Some have no table."""
    run = _trial(paths, folder, random := np.random.default_rng(seed))
    kinds = [str(kind) for kind in random.permutation(np.resize(KINDS, n_faults))]
    for number in range(n_faults):
        if not kinds:
            break
        # A wrong clock stops all other judgement, and two changes of one unit would add up.
        mix = [kinds.pop(0)]
        for kind in list(dict.fromkeys(kinds)):
            if (
                "clock" not in (kind, *mix)
                and kind not in mix
                and len(mix) < 4
                and (number % 2 or kind not in CHANGES)
            ):
                mix.append(kinds.pop(kinds.index(kind)))
        station = Station(random)
        for kind in sorted(mix, key=lambda kind: kind != "board"):
            station.add(kind)
        yield run(station, number, number % 2 or set(mix) & set(CHANGES))
