"""Whether a separation can be trusted, and if not, why."""

import numpy as np

from lofarfa.cumulant.decomposition import Terms
from lofarfa.cumulant.spectrum import DISTORTING, NEGLIGIBLE

MAX_ERROR = 0.2
MAX_IMPURITY = 0.5
MIN_CLEARANCE = 1.3  # Of the weakest source's eigenvalue over the largest that noise makes.
COMPLETE_CLEARANCE = 3.0  # The same, for a count to be taken as complete.
GAUSSIAN = (
    "the data are Gaussian as far as this record shows: no fourth-order cumulant stands above the noise; "
    "record more samples, or use factor analysis, which also finds Gaussian interference"
)


def distorts(left_out: float, weakest: float, noise: float) -> bool:
    """Whether an eigenvalue that is left out is both clearly real and comparable to the weakest source's."""
    return abs(left_out) > max(DISTORTING * abs(weakest), 2 * noise)


def find_problems(
    terms: Terms,
    values: np.ndarray,
    n_detected: int | None,
    noise: float,
    errors: np.ndarray,
    *,
    counted: bool,
) -> tuple[str, ...]:
    """One line, cause then cure, for each reason to distrust `terms`.

    Parameters
    ----------
    values : eigenvalues of K, those of the sources first
    n_detected : how many stand above the sampling noise; None where that is unknown
    noise : the largest eigenvalue that noise makes outside the sources
    errors : (R,) estimated relative errors of the signatures; NaN where unknown
    counted : whether the number of sources came from the data, not from the caller
    """
    if n_detected == 0:
        return (GAUSSIAN,)
    count = len(errors)
    magnitudes = np.abs(values[:count])
    n_weak = np.sum(magnitudes <= max(MIN_CLEARANCE * noise, NEGLIGIBLE * magnitudes[0]))
    n_unstable, n_impure = np.sum(errors > MAX_ERROR), np.sum(terms.impurity > MAX_IMPURITY)
    left_out = np.abs(values[count:]).max(initial=0)
    is_marginal = magnitudes.min() < COMPLETE_CLEARANCE * noise and errors.max() > MAX_ERROR / 4
    checks = [
        (
            n_detected and np.sum(magnitudes >= left_out) < min(n_detected, count),
            "the kurtoses seem to be of mixed sign, which FOOBI-2 cannot separate; use FOOBI",
        ),
        (
            n_weak,
            f"{n_weak} of the {count} sources cannot be told from noise, being too weak, nearly Gaussian or "
            "absent; ask for fewer sources or record more samples",
        ),
        (
            (n_detected or 0) > count and distorts(left_out, magnitudes.min(), noise),
            f"the data hold at least {n_detected} sources, and those beyond the {count} separated distort "
            "the signatures; ask for more sources or add sensors",
        ),
        (
            counted and not n_weak and is_marginal,
            f"the weakest of the {count} sources found is barely above the noise, so more may hide below it "
            "and distort these; record more samples or give the number of sources",
        ),
        (
            n_unstable,
            f"{n_unstable} of the {count} signatures change by more than {MAX_ERROR:.0%} between parts of "
            "the record; record more samples, add sensors or ask for fewer sources",
        ),
        (
            n_impure and not n_weak,
            f"{n_impure} of the {count} terms are not those of one fixed, independent, narrow-band source; "
            "check the number of sources, and use a narrow channel with steady gains and no clipping",
        ),
        (
            not terms.rotation.unique and not n_weak,
            f"this array cannot identify {count} sources, as other signatures fit equally well; "
            "regular arrays identify fewer than irregular ones, so add sensors or ask for fewer sources",
        ),
        (
            not terms.rotation.converged,
            "the search for the signatures did not converge; ask for fewer sources or record more samples",
        ),
    ]
    return tuple(message for failed, message in checks if failed)
