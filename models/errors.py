"""Errors that name their cause: a lack of memory, a damaged file or a mistyped name."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

# PyTorch, Python's threads and the dynamic loader have no exception class for it.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "out of memory",
    "bad_alloc",
    "Storage size calculation overflowed",
    "can't start new thread",
    "failed to map segment",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError | ImportError):
        return any(words in str(error) for words in _OUT_OF_MEMORY)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except Exception as error:  # Decoders, archives and pickles raise nearly anything.
        if is_out_of_memory(error):
            raise MemoryError(f"reading {path}") from error
        raise ValueError(f"cannot read {path}: {error}") from error


def unknown_name(kind: str, name: str, valid: Iterable[str], listing: str = "") -> ValueError:
    """Offers the nearest valid names. Where none is near, it gives ``listing``, or else all."""
    valid = list(dict.fromkeys(valid))
    nearest = difflib.get_close_matches(name.lower().replace("-", "_"), valid)
    others = f"use one of {listing or ', '.join(valid)}"
    hint = f"the nearest are {', '.join(nearest)}" if nearest else others
    return ValueError(f"there is no {kind} {name!r}; {hint}")
