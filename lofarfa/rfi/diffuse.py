"""The Galaxy reaches past the mask. Taking its model off first keeps it out of other fits."""

import numpy as np

from lofarfa.calibration.stefcal import unit
from lofarfa.factor.stacks import power
from lofarfa.rfi.background import Background
from lofarfa.rfi.samples import Samples
from lofarfa.sky.predict import predict_diffuse

_LONGEST_WAVELENGTHS = 8.0  # beyond, it is fainter than the confusion, and slow to predict


def predict_galaxy(background: Background) -> Samples:
    """One matrix: the diffuse sky through the gains, with each feed's amount fitted to the reference."""
    subband, reference, count = background.subband, background.reference, len(background.array)
    products = predict_diffuse(
        background.array,
        reference.time_s,
        reference.frequency_hz,
        background.diffuse,
        polarisations=subband.block.polarisations,
        wavelengths=_LONGEST_WAVELENGTHS,
    )
    gains, data = background.gains.values.astype(np.complex64), reference.matrix.without(background.steady)
    model = subband.joined(products) * np.outer(gains, gains.conj()) * data.present[0]
    model, values = (matrix.reshape((subband.n_feeds, count) * 2) for matrix in (model, data.values[0]))
    sizes = power(model).sum(axis=(1, 3))
    amounts = (model.conj() * values).sum(axis=(1, 3)) / np.where(sizes > 0, sizes, np.inf)
    roots = np.sqrt(amounts.diagonal().real.clip(0))
    model *= (unit(amounts) * np.outer(roots, roots))[:, None, :, None]  # the X–Y phase is free
    return Samples(model.reshape(data.values.shape), data.present, data.n_samples)
