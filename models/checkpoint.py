"""Checkpoints: a network's weights, with all that is needed to use them or to train on."""

from __future__ import annotations

import dataclasses
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from .data.brats import MriPreprocessing
from .data.catalogue import Preprocessing
from .data.crops import CropPreprocessing
from .data.deep import FULL_RANGE
from .data.images import ImagePreprocessing
from .errors import is_out_of_memory
from .libraries import LIBRARIES
from .network import NetworkConfig
from .registry import NETWORKS, create_model
from .settings import Settings

FORMAT = 2
_FOLDER_ATTRIBUTE = 0x10
_MOMENTA = {"sgd": ["momentum_buffer"], "adamw": ["exp_avg", "exp_avg_sq"]}
_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(type(entry.config) for entry in NETWORKS.values()),
        *LIBRARIES.values(),
        *(CropPreprocessing, ImagePreprocessing, MriPreprocessing, Settings),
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
        self.load_into(model)
        return model.eval()

    def load_into(self, model: nn.Module) -> None:
        # A module's own state dict carries its layers' versions, which MNASNet insists on.
        state = model.state_dict()
        state.clear()
        state.update(self.model)
        model.load_state_dict(state)

    def trained_parameters(self, network: nn.Module) -> dict[str, nn.Parameter]:
        parameters = dict(network.named_parameters())
        names = self.config.head_names() if self.settings.head_only else parameters
        return {name: parameter for name, parameter in parameters.items() if name in names}

    def to_bytes(self) -> bytes:
        content: dict[str, Any] = {"format": FORMAT, **vars(self)}
        for name in "config", "preprocessing", "settings":
            record = content[name]
            content[name] = {"kind": type(record).__name__, **dataclasses.asdict(record)}
        # Through memory, since torch.save hides why a write failed.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        return buffer.getvalue()


class UnusableError(Exception):
    """Says what is wrong with a checkpoint that could be read."""


def read_archive(file: BinaryIO) -> dict[str, Any]:
    """``torch.load`` checks no checksum, and skips an entry that is marked as a folder."""
    with zipfile.ZipFile(file) as archive:
        marked = any(entry.external_attr & _FOLDER_ATTRIBUTE for entry in archive.infolist())
        if marked or archive.testzip():
            raise zipfile.BadZipFile("an entry differs from what was saved")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _migrate_format_1(content: dict[str, Any]) -> None:
    """Format 1 read deep images over the whole of 16 bits. Settings' defaults give the rest."""
    if content["preprocessing"]["kind"] == ImagePreprocessing.__name__:
        content["preprocessing"]["deep_range"] = FULL_RANGE


def check_tensors(found: Mapping[str, Any], wanted: Mapping[str, Tensor], what: str) -> None:
    for name, expected in wanted.items():
        tensor = found.get(name)
        if not isinstance(tensor, Tensor):
            raise UnusableError(f"its {what} do not fit its network: they lack {name}")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise UnusableError(f"its {what} hold {name} as a sparse or meta tensor")
        if tensor.shape != expected.shape:
            raise UnusableError(
                f"its {what} do not fit its network: "
                f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected.shape)}"
            )
        if tensor.is_floating_point() != expected.is_floating_point():
            raise UnusableError(f"its {what} hold {name} as {tensor.dtype}, not {expected.dtype}")
        if not tensor.to(expected.dtype).isfinite().all():
            raise UnusableError(f"its {what} hold NaN or infinity in {name}")
        if name.endswith("running_var") and (tensor < 0).any():
            raise UnusableError(f"its {what} hold a negative variance in {name}")
    if extra := sorted(found.keys() - wanted.keys()):
        raise UnusableError(f"its {what} do not fit its network, which has no {extra[0]}")


def _check_parts_agree(checkpoint: Checkpoint) -> None:
    """A file that was edited and saved again has sound checksums, whatever it holds."""
    config, preprocessing = checkpoint.config, checkpoint.preprocessing
    with torch.random.fork_rng(devices=[]):
        network = create_model(config, fused=False)
    check_tensors(checkpoint.model, network.state_dict(), "weights")
    if checkpoint.optimizer:
        parameters = checkpoint.trained_parameters(network)
        (group,) = checkpoint.optimizer["param_groups"]
        if len(group["params"]) != len(parameters):
            raise UnusableError("its optimiser's state is of another network")
        names, states = list(parameters), checkpoint.optimizer["state"].items()
        for key in _MOMENTA[checkpoint.settings.optimizer]:
            momenta = {names[index]: state[key] for index, state in states}
            check_tensors(momenta, {name: parameters[name] for name in momenta}, "momenta")
    if len(checkpoint.classes) != config.num_classes:
        raise UnusableError(
            f"it names {len(checkpoint.classes)} classes, but scores {config.num_classes}"
        )
    if isinstance(preprocessing, ImagePreprocessing) and not (
        preprocessing.is_sound and len(preprocessing.mean) == config.in_channels
    ):
        raise UnusableError(f"its network cannot take images through {preprocessing}")


def _parse(content: dict[str, Any]) -> Checkpoint:
    version = int(content.pop("format"))
    if version == 1:
        _migrate_format_1(content)
    elif version != FORMAT:
        raise UnusableError(
            f"it has format {version}, but this release reads formats 1 to {FORMAT}"
        )
    for name in "config", "preprocessing", "settings":
        try:
            content[name] = _RECORDS[content[name].pop("kind")](**content[name])
        except ValueError as cause:  # Such as a network that the installed timm lacks.
            raise UnusableError(cause) from None
    checkpoint = Checkpoint(**content)
    _check_parts_agree(checkpoint)
    return checkpoint


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Reads a checkpoint of ``sdc train``. A run's folder stands for its best checkpoint."""
    path = Path(path)
    if path.is_dir():
        saved = [path / name for name in ("best.pt", "last.pt") if (path / name).exists()]
        if not saved:
            raise FileNotFoundError(f"{path} is not a run's folder: it has no best.pt or last.pt")
        path = saved[0]
    with path.open("rb") as file:
        try:
            return _parse(read_archive(file))
        except UnusableError as cause:
            raise ValueError(f"cannot use {path}: {cause}") from None
        except ModuleNotFoundError:
            raise
        except Exception as error:  # Damaged archives and pickles raise nearly anything.
            if is_out_of_memory(error):
                raise MemoryError(f"reading {path}") from error
            raise ValueError(f"{path} is damaged, or is not a checkpoint of sdc train") from error
