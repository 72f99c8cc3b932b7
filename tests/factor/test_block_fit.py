"""A block's matrices are fitted together, and without their outliers."""

from dataclasses import replace

import numpy as np
import pytest

from lofarfa.factor import attenuation, fit_factors
from lofarfa.settings.common import FitSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.block import concatenate
from lofarfa.sky.block_fit import fit_block, masked_matrices, sound_block
from lofarfa.sky.simulation import Scene


@pytest.fixture(scope="module")
def block():
    scene, start = (
        Scene(array=stations.station_array("CS002", "LBA_OUTER")),
        frames.parse_time("2020-11-11T17:00"),
    )
    return concatenate([scene.observe(start + hours * 3600, 58e6, 10.0) for hours in (0, 4, 9)])


def test_a_block_gives_the_fits_of_its_matrices_alone(block):
    covariance = block.covariance.copy()
    covariance[1, 0, 0, 7] = covariance[1, 0, 0, :, 7] = covariance[2, 0, 1] = np.nan
    block = replace(block, covariance=covariance)
    fits = list(fit_block(block, FitSettings()))
    assert len(fits) == 5
    for matrix, (place, mask, _) in zip(fits, masked_matrices(block, None), strict=True):
        alone = fit_factors(covariance[place], mask=mask, n_samples=block.n_samples[place[:2]])
        assert (matrix.place, matrix.outliers, matrix.fit.method) == (place, 0, "likelihood")
        np.testing.assert_allclose(matrix.fit.loadings, alone.loadings, rtol=1e-6)


@pytest.mark.parametrize("size", [0.05, 0.3, 0.9, 1000])
@pytest.mark.parametrize("n_factors", [None, 2])
def test_wild_samples_are_left_out(block, size, n_factors):
    settings, covariance = FitSettings(factors=n_factors), block.covariance.copy()
    rows, columns = np.nonzero(np.triu(~next(masked_matrices(block, None))[1]))
    for row, column in zip(rows[[5, 400]], columns[[5, 400]], strict=True):
        covariance[0, 0, 0, row, column] += size * covariance[0, 0, 0, row, row]
        covariance[0, 0, 0, column, row] = covariance[0, 0, 0, row, column].conj()
    clean, fits = (
        next(fit_block(block, settings)),
        list(fit_block(replace(block, covariance=covariance), settings)),
    )
    assert [matrix.outliers for matrix in fits] == [2, 0, 0, 0, 0, 0]
    assert fits[0].loadings.shape == clean.loadings.shape
    assert attenuation(fits[0].loadings, clean.loadings) < 0.01
    assert np.isnan(sound_block(replace(block, covariance=covariance), fits).covariance[:, :, :2]).sum() == 4
