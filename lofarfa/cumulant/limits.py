"""How many sources an array can separate, and how large a problem fits in memory."""

from math import comb, isqrt
from numbers import Integral

from lofarfa.errors import InputError

MAX_COMPONENTS = 64
MAX_SOURCES = 100
NAMES = {"foobi": "FOOBI", "foobi2": "FOOBI-2"}

# Where counting parameters admits decompositions that are exact but wrong: (sensors, complex) -> sources.
_FOOBI2_EXCEPTIONS = {(3, True): 5, (4, True): 13, (4, False): 7}


def max_sources(n_sensors: int, method: str = "foobi", *, is_complex: bool = True) -> int:
    """The most sources that an irregular array of J sensors identifies.

    For FOOBI, R(R−1) ≤ J²(J−1)²/2 (complex) or J²(J²−1)/6 (real). For FOOBI-2, R is at most the size of
    the quadricovariance, and the unknowns are fewer than the distinct cumulants.

    >>> max_sources(4), max_sources(4, "foobi2")
    (9, 13)
    """
    if method not in NAMES:
        raise InputError(f"there is no method {method!r}; choose {' or '.join(NAMES)}")
    j = n_sensors
    if method == "foobi":
        bound = j**2 * (j - 1) ** 2 // 2 if is_complex else j**2 * (j**2 - 1) // 6
        return (1 + isqrt(1 + 4 * bound)) // 2
    if is_complex:
        counted = min(j**2, (comb(j + 1, 2) ** 2 - 1) // (2 * j - 1))
    else:
        counted = min(comb(j + 1, 2), (comb(j + 3, 4) - 1) // j)
    return _FOOBI2_EXCEPTIONS.get((j, is_complex), max(counted, 1))


def require_count(value: object, name: str) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"the number of {name} cannot be {value!r}; give a whole number from 1, or none")


def require_room(n_sensors: int) -> None:
    """Refuse a quadricovariance that would not fit in memory."""
    if n_sensors > MAX_COMPONENTS:
        raise InputError(
            f"the cumulants of {n_sensors} sensors would exhaust memory, which grows as their fourth power; "
            f"reduce the array to at most {MAX_COMPONENTS} principal components, as foobi() does by default"
        )


def require_identifiable(n_sources: int, n_sensors: int, method: str, is_complex: bool) -> None:
    """Refuse more sources than the method identifies or memory holds."""
    require_count(n_sources, "sources")
    limit = max_sources(n_sensors, method, is_complex=is_complex)
    if n_sources > limit:
        wider = max_sources(n_sensors, "foobi2", is_complex=is_complex)
        other = f", or use FOOBI-2, which identifies {wider}" if n_sources <= min(wider, MAX_SOURCES) else ""
        raise InputError(
            f"too many sources: {NAMES[method]} identifies at most {limit} from {n_sensors} independent "
            f"{'complex' if is_complex else 'real'} sensors, not {n_sources}; "
            f"ask for fewer or add sensors{other}"
        )
    if n_sources > MAX_SOURCES:
        raise InputError(
            f"too many sources: {n_sources} would exhaust memory, which grows as their fourth power; "
            f"ask for at most {MAX_SOURCES}"
        )
