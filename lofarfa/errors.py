"""The error that users can act on."""


class InputError(ValueError):
    """Input or settings that cannot be used. The message is one line: the cause, then the cure."""


class Resumable(InputError):
    """A run stopped for a reason that does not spoil its finished units, which are kept."""


def one_line(error: Exception, most: int | None = 200) -> str:
    """Another library's message, fit to quote in an `InputError`."""
    return " ".join(str(error).split())[:most]


def printable(text: object) -> str:
    """Text that any file can hold: the bytes of a file's name that are not UTF-8 are spelt as \\xe9."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
