"""An MS's channels are cleaned alike as stored rows and as matrices."""

from dataclasses import replace

import numpy as np
import pytest

from lofarfa.formats.ingest import ingest, ingest_spectra
from lofarfa.formats.inputs import open_input
from lofarfa.formats.ms.writer import write_ms
from lofarfa.settings.common import InputSettings
from lofarfa.sky.averaging import average_channels
from tests.rfi.scenes import HZ, START_S, clean, kinds, left_db, observe, transmitter

WIDTH_HZ = 195312.5 / 16
CHANNELS = {"frequencies_hz": HZ + WIDTH_HZ * np.arange(16), "width_hz": WIDTH_HZ}


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    """With a transmitter in three channels, and without. Both have a dead antenna and a flagged channel."""
    folder, band_hz = tmp_path_factory.mktemp("channels"), tuple(CHANNELS["frequencies_hz"][[5, 8]] - 1)
    for name, emitters in (("dirty", [transmitter(band_hz=band_hz)]), ("clean", [])):
        block = observe(*emitters, **CHANNELS).corrected(
            np.where(np.arange(48) == 7, 1e-3, 1) * np.ones((2, 1))
        )
        block.covariance[:, 0] = np.nan
        if emitters:
            block.covariance[2, 12, 0, [3, 20], [20, 3]] = 1e3 * np.abs(block.covariance[2, 12, 0, 3, 3])
        write_ms(folder / f"{name}.ms", [block], START_S + 3600)
    return [open_input(folder / f"{name}.ms", InputSettings())[0] for name in ("dirty", "clean")]


def test_later_stages_get_the_mean_of_the_cleaned_channels(chunks):
    dirty, truth = map(ingest_spectra, chunks)
    cleaned, found = clean(dirty)
    _, of_matrices = clean(matrices := ingest(chunks[0], cross_hands=True, channels=True))
    assert dirty.spectra and kinds(found) == kinds(of_matrices) == {"horizon"}
    assert found.change.flagged_samples.tolist() == [[2, 12, 0, 3, 0, 20]]
    assert np.array_equal(found.change.touched, of_matrices.change.touched)
    assert np.isnan(cleaned.covariance[..., 7, :]).all()
    dirty = replace(
        dirty,
        covariance=np.where(
            np.abs(dirty.covariance) < 10 * np.nanmax(np.abs(truth.covariance)), dirty.covariance, np.nan
        ),
    )
    assert left_db(cleaned, dirty, truth) < -27
    expected = average_channels(of_matrices.change.applied(matrices))
    assert left_db(cleaned, dirty, expected) < -40


def test_borrowed_integrations_are_joined_as_rows(chunks):
    own, *nearby = (ingest_spectra(chunks[0].cut(*span)) for span in ((4, 5), (3, 4), (5, 8)))
    _, found = clean(replace(own, nearby=tuple(nearby)))
    assert np.flatnonzero(found.change.touched).tolist() == [5, 6, 7]
    assert {seen.time_s for seen in found.detections} == set(own.times_s)
