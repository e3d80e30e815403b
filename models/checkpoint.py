"""Checkpoints: a network's weights, with all that is needed to use them or to train on."""

from __future__ import annotations

import dataclasses
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .data.brats import MriPreprocessing
from .data.catalogue import Preprocessing
from .data.images import ImagePreprocessing
from .files import write_atomically
from .network import NetworkConfig
from .registry import NETWORKS, create_model
from .settings import Settings

FORMAT = 1
_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(type(entry.config) for entry in NETWORKS.values()),
        *(ImagePreprocessing, MriPreprocessing, Settings),
    )
}
"""The dataclasses that a checkpoint holds, each as a dict whose "kind" names its class."""


@dataclasses.dataclass
class Checkpoint:
    model: dict[str, Tensor]
    config: NetworkConfig
    classes: list[str]
    preprocessing: Preprocessing
    settings: Settings
    fingerprint: str
    """Of the data that it was trained on."""
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """The metrics of each finished epoch."""
    optimizer: dict[str, Any] | None = None
    scaler: dict[str, Any] | None = None

    def build(self, fused: bool = True) -> nn.Module:
        """The network with these weights, in eval mode."""
        model = create_model(self.config, fused=fused)
        model.load_state_dict(self.model)
        return model.eval()

    def save(self, path: Path) -> None:
        content: dict[str, Any] = {"format": FORMAT, **vars(self)}
        for name in "config", "preprocessing", "settings":
            record = content[name]
            content[name] = {"kind": type(record).__name__, **dataclasses.asdict(record)}
        # Through memory, since torch.save hides why a write failed.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_atomically(path, buffer.getvalue())


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Reads a checkpoint of ``sdc train``. A run's folder stands for its best checkpoint."""
    path = Path(path)
    if path.is_dir():
        saved = [path / name for name in ("best.pt", "last.pt") if (path / name).exists()]
        if not saved:
            raise FileNotFoundError(f"{path} is not a run's folder: it has no best.pt or last.pt")
        path = saved[0]
    refusal = f"{path} is damaged, or is not a checkpoint of sdc train"
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            version = int(content.pop("format"))
        except Exception as error:  # Damaged archives and pickles raise nearly anything.
            raise ValueError(refusal) from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, but this release reads format {FORMAT}")
    try:
        for name in "config", "preprocessing", "settings":
            content[name] = _RECORDS[content[name].pop("kind")](**content[name])
        return Checkpoint(**content)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(refusal) from error
