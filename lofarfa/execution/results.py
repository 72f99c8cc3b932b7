"""A run's tables and images as Astropy objects, each read when it is asked for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lofarfa.formats.record import RECORD, read_record

_MOST_NAMED = 12


def read_table(path: Path) -> Any:
    from astropy.table import Table

    return Table.read(path, format="ascii.ecsv")


def read_image(path: Path) -> Any:
    """The first HDU that holds data, in memory."""
    from astropy.io import fits

    with fits.open(path, memmap=False) as hdus:
        return next((hdu for hdu in hdus if hdu.data is not None), hdus[0]).copy()


class ResultFiles(Mapping[str, Any]):
    """The files of one suffix at or beneath `files`, by their path within the folder, less that suffix."""

    def __init__(self, folder: Path, files: Sequence[Path], suffix: str, read: Callable[[Path], Any]) -> None:
        self.folder, self.suffix, self.read = folder, suffix, read
        tops = {path.name for path in files}
        own = (name for name in read_record(folder / RECORD).written if name.split("/")[0] in tops)
        self.names = dict.fromkeys(sorted(name.removesuffix(suffix) for name in own if name.endswith(suffix)))

    def __contains__(self, name: object) -> bool:
        return str(name).removesuffix(self.suffix) in self.names

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"there is no {name!r} among {self!r}")
        return self.read(self.folder / (name.removesuffix(self.suffix) + self.suffix))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        more = f" and {len(self) - _MOST_NAMED} more" * (len(self) > _MOST_NAMED)
        return f"<{self.suffix} files: {', '.join(list(self)[:_MOST_NAMED]) or 'none'}{more}>"
