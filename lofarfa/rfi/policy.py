"""What the user wants removed, and what kept."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.rfi.classify import RFI_CLASSES
from lofarfa.rfi.masts import Peak
from lofarfa.settings.subtract import DEFAULT_ODDS
from lofarfa.sky.catalogue import Source
from lofarfa.sky.galaxy import GALAXY, DiffuseSky


@dataclass(frozen=True, eq=False)
class Policy:
    """The default removes RFI alone.

    Attributes
    ----------
    odds : for RFI against the sky, from which a component is RFI
    everything, bursts : all bright factors go, or all that is not steady, but for the protected
    signatures : (feed, antenna, n) interferers in the raw data, at `signatures_hz` or everywhere
    masts : the emitters that the run has shown to be fixed to the ground
    gains : (subband, feed, antenna) that the run has solved at a time near by. They are tried before solving
    project : what goes is projected out as well as subtracted
    average_s : the time of a mean in which weak RFI is sought, and of a fit of named sources
    precise : positions matter enough to solve for gains that already look good
    draws : a figure will show the snapshot that loses the most
    """

    interference: bool = True
    odds: float = DEFAULT_ODDS
    everything: bool = False
    bursts: bool = False
    remove: tuple[Source, ...] = ()
    protect: tuple[Source, ...] = ()
    signatures: NDArray | None = None
    signatures_hz: float | None = None
    masts: tuple[Peak, ...] = ()
    gains: NDArray | None = None
    project: bool = False
    average_s: float | None = None
    precise: bool = False
    draws: bool = False
    diffuse: DiffuseSky = GALAXY

    @property
    def n_named_terms(self) -> int:
        """The first terms of a change are for the sources to `remove`: one for each feed of each."""
        return 2 * len(self.remove)

    def protects(self, kind: str) -> bool:
        return kind in (source.name for source in self.protect)

    def removes(self, kind: str) -> bool:
        """Whether a component of this class or name goes."""
        if self.everything:
            return not self.protects(kind)
        return kind == "signature" or (self.interference and kind in RFI_CLASSES)

    def covers(self, frequencies_hz: NDArray, width_hz: float) -> bool:
        """Whether the signatures hold in any of these channels."""
        return (
            self.signatures_hz is None or np.abs(frequencies_hz - self.signatures_hz).min() <= 0.51 * width_hz
        )
