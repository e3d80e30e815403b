"""What trials found, in one small file each. A file that cannot be used only costs a new trial."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def _software() -> str:
    """An edited checkout has other kernels under the same version number."""
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py")))))
    return f"{torch.__version__} {source.hexdigest()}"


def key_of(*facts: Any) -> str:
    return hashlib.sha256(repr((_software(), facts)).encode()).hexdigest()[:32]


def _path(key: str) -> Path:
    if folder := os.environ.get("SDC_KERNELS_CACHE"):
        return Path(folder, f"{key}.json")
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sdc_kernels", f"{key}.json"
    )


def read(key: str) -> Any:
    """None if there is no record, or only a damaged one."""
    # Path.home raises RuntimeError for a user with no home.
    with contextlib.suppress(OSError, RuntimeError, ValueError, TypeError):
        checksum, findings = json.loads(_path(key).read_bytes())
        if checksum == key_of(key, findings):
            return findings
    return None


def write(key: str, findings: Any) -> None:
    """Other processes see the whole record or none. ``findings`` must survive JSON unchanged."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps([key_of(key, findings), findings]))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
