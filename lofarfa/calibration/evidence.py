"""Whether a solution is the sky's.

Gains can turn any one plane wave into any calibrator, and a pair of sources into its mirror image. So a
solution counts only if it is borne out by what it was not free to fit: other calibrators, or the Galaxy.
The limits lie above what real matrices reach when they are solved for the wrong hour.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.calibrators import CalibratorSky
from lofarfa.calibration.descent import TINY, Model, energy, unit
from lofarfa.sky.catalogue import CALIBRATORS, SUN

OK = "ok"
NO_DATA = "no data"
NO_CALIBRATOR = "no calibrator is up"
TOO_FEW = "too few antennas"
TOO_COMPACT = "the array is too small to resolve the Galaxy"
ONLY_NOISE = "only noise"
UNCONFIRMED = "no calibrator recognised"
INTERFERENCE = "interference hides the sky"
MIRRORED = "mirrored sky"
STATUSES = (OK, NO_DATA, NO_CALIBRATOR, TOO_FEW, TOO_COMPACT, ONLY_NOISE, UNCONFIRMED, INTERFERENCE, MIRRORED)

_SURE_WITNESS, _FAIR_WITNESS = 13.0, 6.0  # standard deviations
_SURE_GALAXY, _FAIR_GALAXY = 0.55, 0.3  # correlation coefficients
_GALAXY_SIGMAS = 6.0
#: The calibrators' brightness beside the Galaxy's, over what the catalogue says. Real arrays give 0.6 to 2.
_PLAUSIBLE, _TOO_FAINT = (0.55, 3.0), 0.3
_MISSING = 0.25  # calibrators that show less than this share of what they should speak against a solution
#: Witnesses this faint beside the brightest, for their flux or outright, are what a transmitter leaves over.
_LONELY, _LEFT_OVER = 0.02, 0.01
_FEW_FACTORS = 4
_RESOLVED = 0.15  # sources whose visibilities correlate more than this cannot vouch for each other


@dataclass(frozen=True, eq=False)
class GalaxyTest:
    """How well gains make the short baselines look like the Galaxy.

    `data_per_jy` is their size over the model's, and `mean_square` their power.
    """

    seen: NDArray[np.complex64]
    wanted: NDArray[np.complex64]
    n_baselines: int
    data_per_jy: float
    mean_square: float

    def correlation(self, gains: NDArray, *, mirrored: bool = False) -> NDArray[np.float32]:
        """(trial,) for (antenna, trial) gains. `mirrored` takes the data to be conjugated."""
        phases = unit(gains)
        products = self.seen * (self.wanted if mirrored else self.wanted.conj())
        return (phases.conj() * (products @ phases)).real.sum(axis=0)

    def at_least(self, correlation: float) -> float:
        """That correlation, or a higher one if the baselines are too few to trust it."""
        return max(correlation, _GALAXY_SIGMAS / np.sqrt(2 * self.n_baselines + 1))


def galaxy_test(short: NDArray, diffuse: NDArray, bright: NDArray) -> GalaxyTest:
    """Compare short baselines (zero elsewhere), less the (antenna, column) `bright`, with `diffuse`.

    Amplitudes count by their root, so that neither the shortest baselines nor crosstalk decide.
    """
    chosen = (short != 0) & (diffuse != 0)

    def compressed(matrix: NDArray) -> NDArray:
        sizes = np.abs(matrix) * chosen
        return matrix * (chosen / (np.sqrt(sizes) * np.sqrt(sizes.sum()) + np.float32(np.sqrt(TINY))))

    seen, count = (short - bright @ bright.conj().T) * chosen, int(chosen.sum())
    ratio = np.abs(seen).sum() / ((np.abs(diffuse) * chosen).sum() + TINY)
    return GalaxyTest(
        compressed(seen), compressed(diffuse), count // 2, float(ratio), energy(seen) / max(count, 1)
    )


@dataclass(frozen=True)
class Evidence:
    """What speaks for a solution.

    Attributes
    ----------
    witness : standard deviations by which calibrators show, other than the brightest
    galaxy, mirror : the correlation with the Galaxy, and the best that conjugated data would give
    status : "ok", or why the solution is not believed
    """

    witness: float
    galaxy: float
    mirror: float
    status: str

    @property
    def settled(self) -> bool:
        """Whether no rival could do better: a second calibrator is beyond doubt, or joins the Galaxy."""
        least = _SURE_WITNESS if self.galaxy < _SURE_GALAXY else _FAIR_WITNESS / 2
        return self.status in (OK, MIRRORED) and self.witness > least

    @property
    def rank(self) -> tuple[bool, float]:
        """Orders rival solutions."""
        return self.status in (OK, MIRRORED), np.log1p(self.witness) + 4 * max(self.galaxy, self.mirror)


def _witnesses(model: Model, variance: float, gram: NDArray) -> tuple[float, NDArray, NDArray]:
    """Their joint significance, which sources they are, and the error of every source's power."""
    first = model.powers.argmax()
    spreads = np.sqrt(variance * np.linalg.inv(gram + np.diag(1e-3 * gram.diagonal())).diagonal() + TINY)
    others = gram[first] < _RESOLVED * gram[first, first]
    return float(np.linalg.norm((model.powers / spreads)[others])), others, spreads


def still_holds(model: Model, variance: float, gram: NDArray) -> Evidence | None:
    """For the gains of a solution that was believed a moment ago: a witness far beyond doubt will do."""
    witness = _witnesses(model, variance, gram)[0]
    return Evidence(witness, np.nan, np.nan, OK) if witness > 2 * _SURE_WITNESS else None


def weigh(model: Model, variance: float, gram: NDArray, test: GalaxyTest, sky: CalibratorSky) -> Evidence:
    """`variance` is the residual's per baseline, and `gram` the sum of `descent.overlaps`."""
    first = model.powers.argmax()
    witness, others, spreads = _witnesses(model, variance, gram)
    due = np.linalg.norm((sky.sure_fluxes_jy * test.data_per_jy / spreads)[others])
    galaxy = float(test.correlation(model.gains[:, None])[0])
    # In conjugated data, what was taken for the brightest calibrator is the mirror image of any of them.
    mirror = float(test.correlation(model.signatures[:, [first]] * model.vectors, mirrored=True).max())
    fair, sure = test.at_least(_FAIR_GALAXY), test.at_least(_SURE_GALAXY)
    brightness = float(model.powers.sum()) / (test.data_per_jy * sky.fluxes_jy.sum() + TINY)
    is_sun = sky.names[first] == SUN.name  # which may have any power, so that any transmitter can pass for it
    plausible = _PLAUSIBLE[0] < brightness < (np.inf if is_sun else _PLAUSIBLE[1])
    plausible &= due < _SURE_WITNESS or witness > _MISSING * due
    contradicted = galaxy < _FAIR_GALAXY and test.mean_square > 4 * variance and fair == _FAIR_GALAXY
    relative = model.powers / sky.fluxes_jy
    lonely = not is_sun and others.any() and relative[others].max() < _LONELY * relative[first]
    lonely |= model.powers[others].max(initial=0) < _LEFT_OVER * model.powers[first]

    if max(galaxy, mirror) > fair and brightness < _TOO_FAINT:  # a knot in the Galactic plane
        status = UNCONFIRMED
    elif mirror > max(fair, galaxy + 0.2) and (witness > _SURE_WITNESS or (plausible and mirror > sure)):
        status = MIRRORED
    elif contradicted and model.factors.shape[1] > _FEW_FACTORS:  # among many interferers, some pair will fit
        status = UNCONFIRMED
    elif (witness > _SURE_WITNESS * (2 if contradicted or is_sun else 1) and not lonely) or (
        plausible and galaxy > (fair if witness > _FAIR_WITNESS else sure)
    ):
        status = OK
    else:
        status = UNCONFIRMED
    return Evidence(witness, galaxy, mirror, status)


def explain(statuses: Counter[str]) -> str:
    """Why fits failed, the commonest reasons first, with what to do about the first."""
    if not statuses:
        return "the data are all flagged or empty"
    cure = {
        NO_CALIBRATOR: f"observe while one of {', '.join(source.name for source in CALIBRATORS)} is up",
        TOO_FEW: "it takes 12 or more with long baselines",
        TOO_COMPACT: "observe at higher frequencies",
        ONLY_NOISE: "check that the antennas are on, or average for longer",
        INTERFERENCE: "observe another subband or time",
    }.get(statuses.most_common(1)[0][0], "check the station, antenna set, subband and time")
    reasons = ", ".join(
        f"{status} ({count} of {statuses.total()} fits)" for status, count in statuses.most_common(3)
    )
    return f"{reasons}; {cure}"
