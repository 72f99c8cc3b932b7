"""Fit lofarfa/sky/hamaker.json to Hamaker's model of the LOFAR dipoles, as EveryBeam evaluates it.

The model is J. P. Hamaker's, and EveryBeam is ASTRON's. Run this in a virtual environment that has the
`everybeam` package, with VIRTUAL_ENV set:

    python scripts/fit_beam.py > lofarfa/sky/hamaker.json

`lofarfa.sky.beam` gives the form that is fitted.
"""

import json
import sys

import everybeam
import numpy as np
from numpy.polynomial.polynomial import polyvander2d

BANDS_HZ = {"LBA": (10e6, 100e6), "HBA": (100e6, 250e6)}
HARMONICS = (1, -3)
DEGREE = 4


def fit_band(band: str) -> list:
    """Coefficients as (harmonic, θ̂ or φ̂, power of zenith angle, power of frequency, real or imaginary)."""
    low_hz, high_hz = BANDS_HZ[band]
    axes = np.linspace(0, 0.995, 24), np.linspace(-1, 1, 12), np.linspace(0, 2 * np.pi, 16, endpoint=False)
    zenith_angle, frequency, phi = (axis.ravel() for axis in np.meshgrid(*axes))
    model = everybeam.ElementResponse.create(everybeam.ElementResponseModel.hamaker, f"CS002{band}")
    jones = model.response(low_hz + (frequency + 1) / 2 * (high_hz - low_hz), zenith_angle * np.pi / 2, phi)

    powers = polyvander2d(zenith_angle, frequency, (DEGREE, DEGREE))
    columns = []
    for column in range(2):
        # Each harmonic turns the unit vector of this column by that multiple of φ.
        angles = [k * phi + column * np.pi / 2 for k in HARMONICS]
        design = np.block([[part(angle)[:, None] * powers for angle in angles] for part in (np.cos, np.sin)])
        values = jones[:, :, column].T.ravel()
        solution = np.linalg.lstsq(design, values, rcond=None)[0].round(5)
        print(f"{band}: largest error {np.abs(design @ solution - values).max():.1e}", file=sys.stderr)
        columns.append(solution.reshape(len(HARMONICS), DEGREE + 1, DEGREE + 1))
    coefficients = np.stack(columns, axis=1)
    return np.stack([coefficients.real, coefficients.imag], axis=-1).tolist()


if __name__ == "__main__":
    fits = {band: {"range_hz": span, "coefficients": fit_band(band)} for band, span in BANDS_HZ.items()}
    credit = "Fitted by scripts/fit_beam.py to J. P. Hamaker's model, as ASTRON's EveryBeam evaluates it"
    print(json.dumps({"credit": credit, **fits}))
