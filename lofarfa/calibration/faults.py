"""The faults that an input can have, and what each calls for."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

#: A finding is this many standard deviations from what sound inputs show, and a suspicion that many.
SIGMAS = 5.0
SUSPECT_SIGMAS = 3.0

REPAIR, ABSORBED, OBSERVE, NONE = "repair", "absorbed", "observe again", "none"
DEAD, SWAPPED, EXCHANGED, MISPLACED, MISFIT = "dead", "swapped", "exchanged", "misplaced", "misfit"
WEAK, NOISY, OSCILLATING = "weak", "noisy", "oscillating"
REVERSED, DELAY_CHANGED, UNSOLVED = "reversed", "delay changed", "unsolved"
EXCLUDED = "excluded"  # by the user, which is no fault

#: Inputs with these faults get no gain: weight 0 in an H5parm, and correction 1 in a CalTable.
UNUSABLE = (DEAD, SWAPPED, EXCHANGED, MISPLACED, MISFIT)
#: The action that each status calls for. A table absorbs what only turns an input's phase.
ACTIONS = (
    dict.fromkeys((*UNUSABLE, WEAK, NOISY, OSCILLATING), REPAIR)
    | dict.fromkeys((REVERSED, DELAY_CHANGED), ABSORBED)
    | {UNSOLVED: OBSERVE}
)

#: The units of a LOFAR station's electronics, by the number of consecutive RCUs that each holds.
RCUS_PER = {"subrack": 32, "board": 8}


@dataclass(frozen=True)
class Finding:
    """One of `ACTIONS` at one input, with the measurement behind it."""

    feed: int
    antenna: int
    fault: str
    reason: str


def unit_name(kind: str, number: int) -> str:
    """Such as "board 3 (RCUs 24–31)"."""
    return f"{kind} {number} (RCUs {number * RCUS_PER[kind]}–{(number + 1) * RCUS_PER[kind] - 1})"


def rcu_names(rcus: Collection[int]) -> list[str]:
    """With whole subracks and boards first, each named once."""
    names, left = [], set(rcus)
    for kind, size in RCUS_PER.items():
        for number in np.unique([rcu // size for rcu in left]).tolist():
            if (members := set(range(number * size, (number + 1) * size))) <= left:
                names.append(unit_name(kind, number))
                left -= members
    return names + [f"RCU {rcu}" for rcu in sorted(left)]
