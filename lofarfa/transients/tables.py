"""The columns of candidates.ecsv, vetoed.ecsv and sensitivity.ecsv."""

from lofarfa.formats.ecsv import Column


def _measured(name: str, description: str, unit: str = "Jy") -> tuple[Column, Column]:
    error = Column(f"{name}_error", "float64", f"the standard error of {name}", unit)
    return Column(name, "float64", description, unit), error


CANDIDATES = (
    Column("time", "string", "UTC at the middle of the event, at its frequency"),
    Column("ra", "float64", "ICRS", "deg"),
    Column("dec", "float64", "ICRS", "deg"),
    Column("ra_error", "float64", "the standard error toward east, as an angle on the sky", "deg"),
    Column("dec_error", "float64", "the standard error toward north", "deg"),
    Column("frequency", "float64", "the mean of the event's channels", "Hz"),
    Column("frequency_low", "float64", "the lower edge of its band", "Hz"),
    Column("frequency_high", "float64", "the upper edge", "Hz"),
    Column("duration", "float64", "in one channel; one sample for what is shorter", "s"),
    *_measured("dm", "dispersion measure; 0 unless the sweep is significant", "pc / cm3"),
    Column("snr", "float64", "of the matched filter"),
    *_measured("flux", "Stokes I over the steady sky, in that band and duration, corrected for the beam"),
    *_measured("polarised", "the polarised share of it, linear and circular together", ""),
    *_measured("q", "Stokes Q; like U and V, empty where the sky does not fix the X-Y phase"),
    *_measured("u", "Stokes U"),
    *_measured("v", "Stokes V"),
    Column("azimuth", "float64", "from north through east", "deg"),
    Column("elevation", "float64", "fluxes below 28 degrees may be off by a factor of 2", "deg"),
    Column("source", "string", "the named source at that place, such as the Sun or Jupiter"),
    Column("rfi_odds", "float64", "RFI against the sky, by the classifier of subtract"),
    Column("array", "string", "that saw it"),
)
VETOED = (
    CANDIDATES[0],
    Column("class", "string", "scintillation, sidelobe, or a class of RFI"),
    Column("reason", "string", "in words"),
    *CANDIDATES[1:],
)
SENSITIVITY = (
    Column("array", "string", "that was searched"),
    Column("frequency", "float64", "of the channel", "Hz"),
    Column("start", "string", "UTC"),
    Column("end", "string", "UTC"),
    Column("searched", "float64", "the time that had data and gains", "s"),
    Column("sample", "float64", "the length of one sample", "s"),
    Column("noise", "float64", "of one sample at the zenith", "Jy"),
    *(
        Column(
            f"limit_{degrees}", "float64", f"found half the time in one sample, {degrees} degrees up", "Jy"
        )
        for degrees in (90, 60, 30)
    ),
)
