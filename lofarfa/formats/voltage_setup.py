"""Which antennas and frequency a voltage file's rows belong to. Options go before what the file says."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.arrays import find_array, positions_station
from lofarfa.formats.caltable import is_caltable, read_caltable
from lofarfa.formats.positions import as_enu, read_positions
from lofarfa.formats.station_setup import caltable_setup, refuse_foreign_caltable
from lofarfa.formats.voltages import VoltageFile
from lofarfa.settings.unmix import VoltageInputSettings
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray


@dataclass(frozen=True, eq=False)
class VoltageSetup:
    """None stands for what is unknown.

    Attributes
    ----------
    rows : (antenna, polarisation) the file's row of each dipole, X before Y
    corrections : (antenna, polarisation) from the CalTable; ones without it
    """

    rows: NDArray[np.intp]
    corrections: NDArray
    enu_m: NDArray[np.float64] | None
    frequency_hz: float | None
    array: AntennaArray | None


def find_voltage_setup(voltages: VoltageFile, settings: VoltageInputSettings) -> VoltageSetup:
    array = _station(voltages, settings)
    enu_m: NDArray[np.float64] | None
    if settings.positions and array is None:
        enu_m = read_positions(settings.positions)
    elif voltages.positions_m is not None and not (settings.station or settings.positions):
        enu_m = as_enu(voltages.positions_m)
    else:
        enu_m = array.enu_m if array else None
    rows = _rows(voltages, enu_m, array)

    mode = settings.mode or (5 if array and array.antenna_set == "HBA" else 3)
    if settings.frequency and settings.subband:
        raise InputError("--frequency and --subband both set the frequency; give one of them")
    frequency_hz = settings.frequency * 1e6 if settings.frequency else voltages.frequency_hz
    if settings.subband:
        frequency_hz = stations.subband_frequency_hz(settings.subband, mode)
    if frequency_hz is not None and not 1e5 <= frequency_hz <= 1e11:
        raise InputError(f"the file's frequency_hz, {frequency_hz:g}, is not in hertz; give --frequency")

    corrections = np.ones(rows.shape)
    if settings.caltable:
        if not (array and array.rcus is not None and frequency_hz and is_caltable(settings.caltable)):
            raise InputError("--caltable takes a station's CalTable, and needs --station and a frequency")
        if not (settings.mode or settings.subband):
            mode = stations.usual_mode(frequency_hz)
        refuse_foreign_caltable(settings.caltable, array, mode)
        subband = stations.subband_number(frequency_hz, mode)
        if not 0 <= subband < stations.N_SUBBANDS:
            raise InputError(
                f"{frequency_hz / 1e6:g} MHz is not in mode {mode}; check --frequency and --mode"
            )
        rcus = array.rcus if rows.shape[1] == 2 else array.rcus[:, ["xy".index(settings.polarisation)]]
        corrections = np.nan_to_num(
            read_caltable(settings.caltable).usable_corrections[subband, rcus], posinf=0
        )
    return VoltageSetup(rows, corrections, enu_m, frequency_hz, array)


def _station(voltages: VoltageFile, settings: VoltageInputSettings) -> AntennaArray | None:
    field = positions_station(settings.positions)
    if settings.positions and not field:
        if settings.station:
            raise InputError("--positions and --station both place the antennas; give one of them")
        return None
    table = caltable_setup(settings.caltable)
    name = settings.station or field or voltages.station or table.get("station")
    if not name:
        return None
    try:
        name = stations.station_name(name)
    except InputError:
        if settings.station:
            raise
        return None  # The file names another telescope.
    antenna_set = settings.antenna_set or voltages.antenna_set or table.get("antenna_set")
    if not antenna_set and (settings.mode or 0) >= 5:
        antenna_set = "HBA"
    if not antenna_set and stations.shares_receivers(name):
        raise InputError(f"the file does not say which of {name}'s antennas it used; give --antenna-set")
    high_band = (settings.frequency or (voltages.frequency_hz or 0) / 1e6) > 100
    antenna_set = antenna_set or ("HBA" if high_band else "LBA_INNER")
    array = find_array(replace(settings, station=name, antenna_set=antenna_set))
    is_part = (
        not settings.station and voltages.positions_m is not None and len(voltages.positions_m) != len(array)
    )
    return None if is_part else array


def _rows(voltages: VoltageFile, enu_m: NDArray | None, array: AntennaArray | None) -> NDArray[np.intp]:
    rows = np.arange(voltages.shape[0])
    if enu_m is None:
        return rows.reshape(-1, 1 + voltages.has_polarisation_axis)
    if len(rows) == 2 * len(enu_m):
        # A station's rows are its receiver units, and outer antennas have Y on the even one.
        by_receiver = None if array is None or voltages.has_polarisation_axis else array.rcus
        return rows.reshape(-1, 2) if by_receiver is None else by_receiver
    if len(rows) != len(enu_m) or voltages.has_polarisation_axis:
        raise InputError(
            f"the file has {len(rows)} signals, not one or two for each of {len(enu_m)} antennas; "
            "check --station and --antenna-set, or list the recorded antennas in --positions"
        )
    return rows[:, None]
