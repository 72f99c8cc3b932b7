"""FOOBI and FOOBI-2 (De Lathauwer, Castaing and Cardoso, IEEE Trans. Signal Processing 55(6), 2007)."""

import numpy as np

from lofarfa.cumulant import limits
from lofarfa.cumulant.components import Components, principal_components
from lofarfa.cumulant.moments import Quadricovariance, of_centred_blocks
from lofarfa.cumulant.samples import VoltageSamples, blocks_of, checked, covariance_of, mean_of
from lofarfa.cumulant.separation import Separation, separate, spectrum_of

FEWEST_COMPONENTS = 12
SPARE_COMPONENTS = 6  # For the brightest of the Gaussian sources.
MOST_COMPONENTS = 48  # Unless the caller asks for more.


def foobi(
    samples: VoltageSamples,
    n_sources: int | None = None,
    *,
    whiten: bool = True,
    n_components: int | None = None,
) -> Separation:
    """Find the signatures of independent non-Gaussian sources, which may outnumber the sensors.

    The model is x = A s + n, with Gaussian n of any covariance and kurtoses of either sign.

    Parameters
    ----------
    samples : (sensors, N) real or complex
        An array, memory map or HDF5 dataset, read in blocks. Instants with a NaN are left out.
    n_sources : int, optional
        By default, as many as stand above the sampling noise, which undercounts on short records.
    whiten : bool
        Level the powers first, so that strong sources do not drown weak ones.
    n_components : int, optional
        Principal components to decompose. By default six more than there are sources, from 12 to 48.

    Raises
    ------
    InputError
        For visibilities, Gaussian data with no `n_sources`, or more sources than can be identified.
    """
    return _from_samples(samples, n_sources, "foobi", whiten, n_components)


def foobi2(
    samples: VoltageSamples,
    n_sources: int | None = None,
    *,
    whiten: bool = True,
    n_components: int | None = None,
) -> Separation:
    """As `foobi`, for still more sources per sensor, but slower, and all kurtoses must share one sign."""
    return _from_samples(samples, n_sources, "foobi2", whiten, n_components)


def foobi_from_cumulant(
    cumulant: Quadricovariance | np.ndarray, n_sources: int | None = None, *, whiten: bool = True
) -> Separation:
    """`foobi` from a `Quadricovariance`, or from c_ijkl as a (J, J, J, J) or (J², J²) array.

    Only a measured quadricovariance can be whitened and yields error estimates. For any other, the
    default `n_sources` is its rank.
    """
    return _from_cumulant(cumulant, n_sources, "foobi", whiten)


def foobi2_from_cumulant(
    cumulant: Quadricovariance | np.ndarray, n_sources: int | None = None, *, whiten: bool = True
) -> Separation:
    """`foobi2` from a cumulant; see `foobi_from_cumulant`."""
    return _from_cumulant(cumulant, n_sources, "foobi2", whiten)


def _from_samples(
    samples: VoltageSamples, n_sources: int | None, method: str, whiten: bool, n_components: int | None
) -> Separation:
    samples = checked(samples)
    n_sensors, is_complex = samples.shape[0], samples.dtype.kind == "c"
    if n_components is not None:
        limits.require_count(n_components, "components")
        n_sensors = min(n_sensors, n_components)
        limits.require_room(n_sensors)
    if n_sources is not None:
        limits.require_identifiable(n_sources, n_sensors, method, is_complex)
    mean, n_samples = mean_of(samples)
    available = principal_components(covariance_of(samples, mean, n_samples), whiten)
    most = min(len(available), n_components or MOST_COMPONENTS)
    size = n_components or max(FEWEST_COMPONENTS, (n_sources or 0) + SPARE_COMPONENTS)
    while True:
        kept = available.leading(min(size, most))
        blocks = (kept.forward @ (block - mean) for block in blocks_of(samples))
        cumulant = of_centred_blocks(blocks, n_samples)
        spectrum = spectrum_of(cumulant, n_sources)
        # Many sources crowded into few components look Gaussian, so finding none also earns a wider look.
        wanted = spectrum.n_detected + SPARE_COMPONENTS if spectrum.n_detected else 2 * FEWEST_COMPONENTS
        if n_sources or len(kept) >= min(wanted, most):
            break
        size = max(wanted, size + size // 2)
    record = (samples, mean, n_samples) if len(kept) < len(available) else None
    return separate(cumulant, spectrum, n_sources, method, kept, record)


def _from_cumulant(
    cumulant: Quadricovariance | np.ndarray, n_sources: int | None, method: str, whiten: bool
) -> Separation:
    if not isinstance(cumulant, Quadricovariance):
        cumulant = Quadricovariance.from_tensor(cumulant)
    size, is_complex = cumulant.coordinates.size, cumulant.coordinates.is_complex
    if n_sources is not None:
        limits.require_identifiable(n_sources, size, method, is_complex)
    components = Components(np.eye(size), np.eye(size))
    if whiten and cumulant.covariance is not None:
        components = principal_components(cumulant.covariance, whiten)
        cumulant = cumulant.transformed(components.forward)
    return separate(cumulant, spectrum_of(cumulant, n_sources), n_sources, method, components, None)
