"""From subbands to their backgrounds. Small matrices are fitted far faster together than one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from lofarfa.rfi import flags, tracking
from lofarfa.rfi.background import Background, sources_up
from lofarfa.rfi.gains import claimed_gains, solved_gains
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.reference import Reference, find_reference, steady_factors
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.screen import Screening, screen
from lofarfa.rfi.subband import Subband, autocorrelations, describe_subband, whiten
from lofarfa.settings.common import FitSettings
from lofarfa.sky.block import Block
from lofarfa.sky.model_visibilities import ModelVisibilities


@dataclass(frozen=True, eq=False)
class Job:
    """One subband to clean.

    Attributes
    ----------
    gains : (feed, antenna) each, to be tried before solving
    sought : the kinds of fault that it is still to be searched for
    faults : those that were found, and are missing from the block
    """

    block: Block
    gains: Sequence[NDArray]
    policy: Policy
    sought: tuple[str, ...] = ()
    faults: tuple[ModelVisibilities, ...] = ()

    def without(self, kind: str, places: NDArray) -> "Job":
        """Without faults of a kind, `samples` or `inputs`. Only the kinds after it are still sought."""
        found = replace(self.unchanged(), **{f"flagged_{kind}": places})
        sought = self.sought[self.sought.index(kind) + 1 :]
        return replace(self, block=found.applied(self.block), sought=sought, faults=(*self.faults, found))

    def unchanged(self) -> ModelVisibilities:
        n_times, n_channels = (self.block.spectra or self.block).n_samples.shape
        return ModelVisibilities.nothing(n_times, n_channels, len(self.block.array))

    def with_flags(self, change: ModelVisibilities) -> ModelVisibilities:
        """A change that also flags the faults."""
        for found in self.faults:
            change = change.with_flags_of(flags.passing(found))
        return change


class Prepared(NamedTuple):
    screening: Screening
    means: Samples  # the regions', whitened
    background: Background
    rows: list[dict[str, Any]]  # of fits.ecsv


class _Referenced(NamedTuple):
    subband: Subband
    reference: Reference
    screening: Screening
    means: Samples
    ground: dict[float, NDArray]


def _referenced(job: Job, settings: FitSettings) -> tuple[Job, _Referenced | None]:
    """Screen, leave out corrupt samples, whiten, and find the reference. None if there are no data."""
    if (subband := describe_subband(job.block, settings)) is None:
        return job, None
    screening = screen(subband)  # from here on, the channels of an integration that are alike are one matrix
    if "samples" in job.sought and len(corrupt := flags.corrupt_samples(subband, screening)):
        return _referenced(job.without("samples", corrupt), settings)
    integrations, ordinary = screening.integrations, slice(len(screening.integrations))
    subband = whiten(subband, integrations, screening.products[ordinary], screening.bandpass)
    means = subband.means(screening.regions, screening.products)
    times_s = job.block.times_s[[region.times[0] for region in integrations]]
    ground = tracking.ground_factors(subband, means[ordinary], times_s)
    autos = autocorrelations(subband, screening.products[ordinary]) / subband.scale**2
    reference = find_reference(subband, means[ordinary], autos, times_s, ground)
    turning = dict(zip(times_s.tolist(), ground, strict=True))
    return job, _Referenced(subband, reference, screening, means, turning)


def prepare(jobs: Sequence[Job], settings: FitSettings) -> list[tuple[Job, Prepared | None]]:
    """Find the reference, its bright factors and the gains of each job. All are of one array and one sky."""
    begun = [_referenced(job, settings) for job in jobs]
    filled = {job: own for job, own in begun if own}
    steady = dict(zip(filled, steady_factors([own[:2] for own in filled.values()], settings), strict=True))

    gains, unsure = {}, []
    for job, own in filled.items():
        gains[job], will_do = claimed_gains(*own[:2], steady[job][0], job.gains, precise=job.policy.precise)
        unsure += [job] * (not will_do)
    if unsure:
        cases = [(*filled[job][:2], gains[job]) for job in unsure]
        gains.update(zip(unsure, solved_gains(cases, unsure[0].policy.diffuse), strict=True))

    prepared = {}
    for job, (subband, reference, screening, means, ground) in filled.items():
        sources = sources_up(job.block.array, reference.time_s, reference.frequency_hz, job.policy.protect)
        sources = tracking.sources_in_beam(job.block, reference.time_s, sources)
        factors, rows = steady[job]
        background = Background(subband, reference, factors, gains[job], sources, job.policy.diffuse, ground)
        prepared[job] = Prepared(screening, means, background, rows)
    return [(job, prepared.get(job)) for job, _ in begun]
