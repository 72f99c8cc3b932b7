import json

import numpy as np
import pytest

import lofarfa
from lofarfa.sky import catalogue, frames
from tests.images import table
from tests.rfi.scenes import QUICK, cross_norm, digest, flux

QUIET = {350: [0, 1, 2], 370: [0, 1, 2, 3, 4, 6, 7, 8, 9]}


def slots(path):
    return np.fromfile(path, "<c16").reshape(-1, 96, 96)


@pytest.fixture(scope="module", params=[False, True], ids=["raw", "with table"])
def cs501(request, real, tmp_path_factory):
    files = {number: real(f"cs501/*sb{number}*") for number in (300, 350, 370, 410)}
    options = {"caltable": real("cs501/CalTable*")} if request.param else {}
    output, before = tmp_path_factory.mktemp("cs501"), [digest(path) for path in files.values()]
    lofarfa.subtract(files.values(), output, station="CS501", **options, **QUICK)
    assert before == [digest(path) for path in files.values()]
    return output, {number: (slots(path), slots(output / path.name)) for number, path in files.items()}


@pytest.mark.parametrize("subband", QUIET)
def test_bursts_are_cleaned_to_the_noise_and_quiet_seconds_stay(cs501, subband):
    (raw, cleaned), quiet = cs501[1][subband], QUIET[subband]
    for left_out in quiet[:3]:
        mean = raw[[slot for slot in quiet if slot != left_out]].mean(axis=0)
        distance = cross_norm(raw[left_out] - mean)
        assert max(cross_norm(slot - mean) for slot in raw) > 10 * distance
        assert max(cross_norm(slot - mean) for slot in cleaned) < 1.3 * distance
    np.testing.assert_array_equal(cleaned[quiet], raw[quiet])
    np.testing.assert_array_equal(cleaned, cleaned.conj().swapaxes(1, 2))


def test_the_steady_interferer_goes_and_a_quiet_subband_is_untouched(cs501):
    raw, cleaned = cs501[1][410]
    assert cross_norm(raw) > 3 * cross_norm(cleaned)
    np.testing.assert_array_equal(*cs501[1][300])


def test_the_burst_is_listed_with_its_bearing(cs501):
    rows = table(cs501[0] / "emitters.ecsv")
    (row,) = rows[np.abs(rows["frequency"] - 370 * 195312.5) < 1]
    assert row["time"] == "2020-11-11T13:11:41.500"
    assert (row["azimuth"], row["elevation"]) == pytest.approx((97, 16), abs=1.5)
    assert row["suppression"] > 15


@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("se607/2*", {"station": "SE607", "subband": 307}), ("cs501/*sb300*", {"station": "CS501"})],
)
def test_named_sources_fall_by_15_db(real, tmp_path, name, options, with_table):
    path, caltable = real(name), real(name[:5] + "/CalTable*")
    given = {"caltable": caltable} if with_table else {}
    lofarfa.subtract(path, tmp_path, remove=["Cas A", "cyg_a"], **options, **given, **QUICK)
    (before,), (after,) = (
        lofarfa.read(file, caltable=caltable, **options) for file in (path, tmp_path / path.name)
    )
    for source in (catalogue.CAS_A, catalogue.CYG_A):
        assert abs(flux(after, source).mean()) < 10**-1.5 * flux(before, source).mean()


def beam_power(files, caltable, enu):
    """The mean Stokes I toward a direction, beyond 4λ, over the autocorrelations."""
    powers = []
    for block in lofarfa.read(files, station="IE613", caltable=caltable):
        block, hz = block.apply_gains(), block.frequencies_hz[0]
        long = ~lofarfa.baseline_mask(block.array.enu_m, hz)
        vector = frames.steering(block.array.enu_m, hz, enu[None])[:, 0]
        turned = block.covariance[0, 0, :2] * np.outer(vector.conj(), vector)
        powers.append(np.nanmean(turned[:, long].real))
    return np.array(powers)


def test_ie613s_transmitter_goes_in_every_epoch_and_is_listed_once(real, tmp_path):
    table_path = real("ie613/CalTable*")
    files = sorted(table_path.parent.glob("*sb210*"))
    lofarfa.subtract(files, tmp_path / "out", station="IE613", plot=False, **QUICK)
    cleaned, enu = [tmp_path / "out" / file.name for file in files], frames.enu_direction(84, 9)
    before, after = (beam_power(own, table_path, enu) for own in (files, cleaned))
    assert np.abs(after).mean() < 0.25 * before.mean()
    lofarfa.locate(files, tmp_path / "where", station="IE613", size=32, plot=False, **QUICK)
    rows = table(tmp_path / "where/emitters.ecsv")
    (row,) = rows[np.abs(rows["azimuth"] - 84) < 5]
    assert row["n_detections"] >= 4


def test_lv614s_suppression_is_true_and_its_copy_is_called_contaminated(real, tmp_path):
    def peak(path):
        (block,) = lofarfa.read(path, station="LV614")
        images = lofarfa.sky_image(block.covariance[0, 0], block.array.enu_m, block.frequencies_hz[0], 128)
        return np.nanmax(images.sum(axis=0))

    raw = real("lv614/*.dat")
    notes = lofarfa.subtract(raw, tmp_path, station="LV614", plot=False, **QUICK).notes
    fall_db = 10 * np.log10(peak(raw) / peak(tmp_path / raw.name))
    assert table(tmp_path / "emitters.ecsv")["suppression"].max() < fall_db + 3
    assert f"{raw.name} is still contaminated" in " ".join(notes)


def test_lv614_hears_its_interferer_in_the_south_east(real, tmp_path):
    lofarfa.locate(real("lv614/*.dat"), tmp_path, station="LV614", size=32, **QUICK)
    assert all(112.5 < azimuth < 157.5 for azimuth in table(tmp_path / "emitters.ecsv")["azimuth"][:3])
    line = json.loads((tmp_path / "emitters.geojson").read_text())["features"][0]["geometry"]
    east, north = np.subtract(*line["coordinates"][::-1])
    assert line["type"] == "LineString" and east > 0 > north


def test_the_sun_on_the_horizon_does_not_shelter_lv614s_interferer(real, tmp_path):
    def cross_power(inputs):
        matrices = next(lofarfa.read(inputs, station="LV614")).covariance[0, 0]
        return np.linalg.norm(np.nan_to_num(matrices) * ~np.eye(96, dtype=bool))

    lofarfa.subtract(real("lv614/*.dat"), tmp_path, station="LV614", **QUICK)
    assert cross_power(tmp_path) < 0.4 * cross_power(real("lv614/*.dat"))


def test_ie613_places_its_neighbour_alike_on_two_days(real, tmp_path):
    files = [real(f"ie613/*{time}*") for time in ("111255", "025755", "090910")]
    lofarfa.locate(files, tmp_path, station="IE613", size=32, **QUICK)
    first, rows = table(tmp_path / "emitters.ecsv")[0], table(tmp_path / "detections.ecsv")
    rows = rows[rows["emitter"] == first["emitter"]]
    assert len(rows) == 3 and first["class"] == "near-field"
    assert np.hypot(rows["east"] - first["east"], rows["north"] - first["north"]).max() < 4


@pytest.mark.parametrize("name", ["se607_casa_j2000", "aavs2_ch100", "aavs3_ch204", "lofar_hba_7_stations"])
def test_a_real_sky_without_interference_is_left_alone(real_ms, tmp_path, name):
    ms = real_ms(name)
    assert not lofarfa.subtract(ms, tmp_path, **QUICK).failures
    for before, after in zip(lofarfa.read(ms), lofarfa.read(tmp_path / ms.name), strict=True):
        np.testing.assert_array_equal(after.covariance, before.covariance)
