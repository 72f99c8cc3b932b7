"""The examples in the manual of version 0.1.0 still run, on small inputs of the names that they use."""

import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import lofarfa
from lofarfa.cli import main
from lofarfa.cumulant import (
    foobi2_from_cumulant,
    foobi_from_cumulant,
    max_sources,
    mixing_error,
    quadricovariance,
)
from lofarfa.factor import fit_factors, spatial_filter
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.voltages import simulate_voltages

STORED = Path(__file__).parent / "0.1.0"
TABLE = "CalTable-002-LBA_OUTER-10_90.dat"
QUICK = {"workers": 1, "quiet": True}

#: Each command, with files that the manual says it leaves.
SIMULATED = {
    "image observation/SB000.ms observation/SB001.ms -o sky": "before.fits sources.fits summary.png",
    f"calibrate sweeps/ --station CS002 --antenna-set LBA_OUTER --caltable {TABLE} -o new": TABLE,
    f"image sweeps --station CS002 --caltable {TABLE} -o xst": "factors.h5 sources.ecsv fits.ecsv",
    "image observation/SB000.ms --caltable gains.h5 -o images": "before.fits",
    "subtract observation/ -o cleaned": "SB000.ms emitters.ecsv kept.ecsv summary.png",
    "subtract big.ms --column CLEANED_DATA -o log": "emitters.ecsv",
    "subtract observation/SB000.ms --remove CasA,CygA -o demixed": "SB000.ms",
    "locate observation/ -o where": "detections.ecsv emitters.geojson ground_map.png ground_map.fits",
    "image observation --snapshots --light-curve 'Cas A' --light-curve 330.5,20.1 -o night": "movie.gif",
    "image sweeps --station CS002 --watch --idle 0.2 -o live": "status.html summary.png residual.fits",
    "convert sweeps -o converted": "run.yaml",
    "simulate --voltages --samples 5000 -o sim": "voltages.h5",
    "unmix voltages/voltages.h5 -o signals": "signatures.h5 signatures.ecsv signatures.fits summary.png",
    "run pipeline/paper.yaml --subbands 2 -o paper": "image/summary.png",
    "run pipeline/imaging.yaml sweeps/ --station CS002 -o results": "image/light_curves.ecsv",
    "run pipeline/calibration.yaml sweeps/ --station CS002 -o table": TABLE,
    "run pipeline/interference.yaml observation/ -o copies": "SB001.ms",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(path := tmp_path_factory.mktemp("manual")):
        lofarfa.simulate("observation", subbands=2, duration=2, emitter=["100,300,-5"], **QUICK)
        lofarfa.simulate(
            "sweeps", format="xst", subbands=8, low=45, high=75, duration=1, gain_errors=1, **QUICK
        )
        lofarfa.simulate("voltages", voltages=True, antennas=8, samples=40000, **QUICK)
        shutil.copytree("observation/SB000.ms", "big.ms")
        shutil.copytree(STORED / "pipeline", "pipeline")
        shutil.copy(STORED / "cal" / TABLE, ".")
        lofarfa.calibrate("observation", "cal", **QUICK)
        shutil.copy("cal/gains.h5", ".")
    return path


@pytest.mark.parametrize("command", SIMULATED)
def test_a_command_runs(command, folder, monkeypatch):
    monkeypatch.chdir(folder)
    words = shlex.split(command)
    assert main([*words, "--workers", "1"]) == 0
    names = SIMULATED[command].split()
    assert all(list(Path(words[-1]).rglob(Path(name).name)) for name in names)


def test_the_manifest_names_real_data(real, tmp_path):
    real("rs509/*xst.dat")
    assert main(["image", str(STORED / "data_manifest.yaml"), "--dataset", "rs509", "-o", str(tmp_path)]) == 0


def test_the_python_examples_run(folder):
    assert "CS002" in lofarfa.info(folder / "observation/SB000.ms")
    block = next(lofarfa.read(folder / "observation/SB001.ms", caltable=folder / "gains.h5", average=10))
    positions_m, frequency_hz, covariance = block.array.enu_m, block.frequencies_hz[0], block.covariance[0, 0]
    for mask in (lofarfa.baseline_mask(positions_m, frequency_hz), choose_mask(positions_m, frequency_hz)[0]):
        fit = fit_factors(covariance, mask=mask, n_samples=block.n_samples[0, 0])
        assert fit.converged.all()
    assert np.abs(spatial_filter(fit.loadings) @ fit.loadings).max() < 1e-5 * np.abs(fit.loadings).max()
    images = lofarfa.sky_image(fit.loadings @ fit.loadings.conj().mT, positions_m, frequency_hz, 64)
    assert images.shape[1:] == lofarfa.pixel_directions(64).shape[:2]
    components = lofarfa.name_factors(
        fit.loadings[0], positions_m, frequency_hz, {"up": np.array([0, 0, 1.0])}
    )
    assert all(one.power > 0 and len(one.enu) == 3 and len(one.signature) == 48 for one in components)

    truth = simulate_voltages(positions_m[:8], 60e6, 20000, kinds=["qam4", "qam16", "fm"])
    result = lofarfa.foobi(truth.samples)
    assert result.converged and len(result.kurtoses) == len(result.errors) <= max_sources(8)
    assert result.reliable == (not result.problems) and result.residual < 1
    for solve in (foobi_from_cumulant, foobi2_from_cumulant):
        assert mixing_error(truth.mixing, solve(quadricovariance([truth.samples]), 3).mixing) < 0.2
