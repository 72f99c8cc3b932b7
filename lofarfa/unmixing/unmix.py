"""`lofarfa unmix`: each interferer's signature and direction, from voltage samples."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.cumulant import Separation, foobi, foobi2
from lofarfa.errors import InputError
from lofarfa.execution.run import Outcome, PathLike, Paths, Run, as_paths, carry_out
from lofarfa.formats.selection import excluded_inputs, refuse_unmatched
from lofarfa.formats.signatures import Signatures, write_signatures
from lofarfa.formats.voltage_setup import VoltageSetup, find_voltage_setup
from lofarfa.formats.voltages import VoltageFile, open_voltages
from lofarfa.settings.unmix import UnmixSettings
from lofarfa.unmixing.bearing import AMBIGUOUS, UNMATCHED, Bearing, find_bearing
from lofarfa.unmixing.figure import draw_signatures
from lofarfa.unmixing.products import signal_kind, write_signature_images, write_signature_table

_DOUBTS = {
    UNMATCHED: "no plane wave clearly matches: the phases are uncalibrated (give --caltable), the source is "
    "near, or the antennas are too few. The signatures do not depend on this",
    AMBIGUOUS: "several directions match alike, because the array is sparse or regular",
}


def _voltage_files(path: Path) -> list[Path]:
    """A folder stands for its .npy and HDF5 files."""
    inside = sorted(path.glob("[!.]*")) if path.is_dir() else []
    return [file for file in inside if file.suffix.lower() in (".npy", ".h5", ".hdf5")] or [path]


def unmix(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Separate the man-made signals in one file of voltage samples. Options: `UnmixSettings`.

    A separation that cannot be trusted is still written, marked so, and its reasons are in `failures`.
    """
    settings, paths = UnmixSettings.parse(options), as_paths(inputs)
    if not paths:
        raise InputError("no input; give a .npy or HDF5 file of voltage samples")
    paths = [file for path in paths for file in _voltage_files(path)]
    with open_voltages(paths[0], settings.dataset) as voltages:
        if len(paths) > 1:
            raise InputError(f"unmix takes one file of voltages, not {len(paths)}; run it on each")
        setup = find_voltage_setup(voltages, settings)
    left_out = _excluded_rows(setup, settings.exclude)

    def work(run: Run) -> None:
        has_directions = setup.enu_m is not None and setup.frequency_hz is not None
        pictures = ["signatures.fits", *["summary.png"] * settings.plot] * has_directions
        run.output.claim(["signatures.h5", "signatures.ecsv", *pictures])
        _write(run, run.runner.call(partial(_separate, paths[0], settings, left_out)), setup, settings)

    return carry_out(work, {"unmix": settings}, paths, output)


def _excluded_rows(setup: VoltageSetup, exclude: tuple[str, ...]) -> NDArray[np.intp]:
    count, n_feeds = setup.rows.shape
    names = setup.array.antenna_names if setup.array else [f"antenna{number}" for number in range(count)]
    found = excluded_inputs(exclude, names, setup.array.rcus if setup.array else None)
    refuse_unmatched([word for word, chosen in found.items() if not chosen.any()], names)
    return setup.rows[sum(found.values(), np.zeros((2, count), bool))[:n_feeds].T]


@dataclass(frozen=True)
class _Without:
    """Samples in which some rows are as those of dead inputs are: zero."""

    voltages: VoltageFile
    rows: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, int]:
        return self.voltages.shape

    @property
    def dtype(self) -> np.dtype:
        return self.voltages.dtype

    def __getitem__(self, index: tuple[slice, slice]) -> NDArray:
        block = self.voltages[:, index[1]]
        block[self.rows] = 0
        return block[index[0]]


def _separate(path: Path, settings: UnmixSettings, left_out: NDArray[np.intp]) -> Separation:
    method = foobi if settings.method == "foobi" else foobi2
    with open_voltages(path, settings.dataset) as voltages:
        return method(_Without(voltages, left_out), settings.sources, n_components=settings.components)


def _write(run: Run, separation: Separation, setup: VoltageSetup, settings: UnmixSettings) -> None:
    mixing = separation.mixing[setup.rows.ravel()]
    signatures = Signatures(
        mixing=mixing.conj() if settings.conjugate else mixing,
        kurtoses=separation.kurtoses,
        errors=separation.errors,
        problems=separation.problems,
        frequency_hz=setup.frequency_hz,
        positions_m=setup.enu_m,
        n_polarisations=setup.rows.shape[1],
        station=setup.array.name if setup.array else "",
        antenna_set=setup.array.antenna_set if setup.array else "",
        input_rows=setup.rows.ravel(),
    )
    bearings = _bearings(signatures, setup, settings.size, run.notes)
    write_signatures(run.folder / "signatures.h5", signatures)
    write_signature_table(run.folder / "signatures.ecsv", signatures, bearings)
    if bearings:
        write_signature_images(run.folder / "signatures.fits", signatures, bearings)
    if bearings and settings.plot:
        titles = [
            f"{number}: {signal_kind(kurtosis)}, error {error:.1%}"
            for number, (kurtosis, error) in enumerate(
                zip(signatures.kurtoses, signatures.errors, strict=True), 1
            )
        ]
        draw_signatures(run.folder / "summary.png", _caption(signatures), titles, bearings)
    if settings.sources is None and separation.n_sources >= separation.n_components:
        run.notes.append(
            f"the {separation.n_sources} sources found fill the array, so much weaker ones may be missed; "
            "give --sources if you know their number"
        )
    run.failures += [f"unreliable: {problem}" for problem in separation.problems]
    run.facts["separation"] = {
        name: getattr(separation, name)
        for name in ("n_sources", "n_components", "residual", "converged", "reliable")
    }


def _bearings(
    signatures: Signatures, setup: VoltageSetup, size: int | None, notes: list[str]
) -> list[Bearing]:
    """One for each signature, or none, with a note that says why."""
    if not np.iscomplexobj(signatures.mixing):
        notes.append("no directions: real samples carry no phase; give complex samples of one channel")
        return []
    if setup.enu_m is None or setup.frequency_hz is None:
        wanted = ["--station or --positions"] * (setup.enu_m is None) + ["--frequency"] * (
            not setup.frequency_hz
        )
        notes.append(f"no directions: give {', and '.join(wanted)}")
        return []
    if not np.ptp(setup.enu_m[:, :2], axis=0).any():
        notes.append("no directions: the antennas are all in one place; check their positions")
        return []
    bearings = [
        find_bearing(
            column.reshape(setup.rows.shape) * setup.corrections, setup.enu_m, setup.frequency_hz, size
        )
        for column in signatures.mixing.T
    ]
    for status, reason in _DOUBTS.items():
        if numbers := [str(n) for n, bearing in enumerate(bearings, 1) if bearing.status == status]:
            notes.append(f"doubtful direction of source {', '.join(numbers)}: {reason}")
    return bearings


def _caption(signatures: Signatures) -> str:
    parts = [
        "" if signatures.reliable else "UNRELIABLE",
        f"{signatures.station} {signatures.antenna_set}".strip(),
        f"{(signatures.frequency_hz or 0) / 1e6:.2f} MHz",
    ]
    return "   ".join(filter(None, parts))
