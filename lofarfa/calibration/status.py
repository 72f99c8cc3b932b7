"""How the fit of one matrix ended."""

from collections import Counter

from lofarfa.sky.catalogue import CALIBRATORS

LEAST_ANTENNAS = 12

OK = "ok"
NO_DATA = "no data"
NO_CALIBRATOR = "no calibrator is up"
TOO_FEW = "too few antennas"
TOO_COMPACT = "the array is too small to resolve the Galaxy"
ONLY_NOISE = "only noise"
UNRECOGNISED = "no calibrator recognised"
INTERFERENCE = "interference hides the sky"
MIRRORED = "mirrored sky"
#: These two were solved, but the station's calibration does not rest on them.
DISTURBED, DISAGREES = "rejected: interference", "rejected: disagrees with the rest"
TOO_FAINT = "the calibrators are too faint"
STATUSES = (
    OK,
    NO_DATA,
    NO_CALIBRATOR,
    TOO_FEW,
    TOO_COMPACT,
    ONLY_NOISE,
    UNRECOGNISED,
    INTERFERENCE,
    MIRRORED,
    TOO_FAINT,
    DISTURBED,
    DISAGREES,
)

_CURES = {
    NO_CALIBRATOR: f"observe while one of {', '.join(source.name for source in CALIBRATORS)} is up",
    TOO_FEW: f"it takes {LEAST_ANTENNAS} or more with long baselines",
    TOO_COMPACT: "give a map as --sky-model, or observe at higher frequencies",
    ONLY_NOISE: "check that the antennas are on, or average for longer",
    TOO_FAINT: "average for longer, or observe while Cas A or Cyg A is high",
    INTERFERENCE: "observe another subband or time",
}


def code(status: str) -> int:
    """The number under which records hold a status."""
    return STATUSES.index(status)


def explain(statuses: Counter[str]) -> str:
    """Why fits failed, the commonest reasons first, with what to do about the first."""
    if not statuses:
        return "the data are all flagged or empty"
    cure = _CURES.get(statuses.most_common(1)[0][0], "check the station, antenna set, subband and time")
    reasons = ", ".join(
        f"{status} ({count} of {statuses.total()} fits)" for status, count in statuses.most_common(3)
    )
    return f"{reasons}; {cure}"
