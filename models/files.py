"""Writing files so that none is ever left half written."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path


def write_atomically(contents: Mapping[Path, bytes], outdated: Iterable[Path] = ()) -> None:
    """Removes ``outdated`` and replaces the files, in order, once all of them are on the disk."""
    partials = {path: path.with_name(f".{path.name}.partial") for path in contents}
    try:
        for path, partial in partials.items():
            with partial.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path in outdated:
            path.unlink(missing_ok=True)
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
