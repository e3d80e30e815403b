"""A run's first weights: random, or taken from a checkpoint, a file of tensors or a hub."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ..checkpoint import Checkpoint, UnusableError, check_tensors, load_checkpoint, read_archive
from ..errors import is_out_of_memory
from ..libraries import LibraryConfig
from ..network import NetworkConfig

Weights = dict[str, Tensor]

AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
"""Of GoogLeNet and Inception, which are built without them."""
NEW_HEAD_STD = 0.01
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "module.")
"""Of DistributedDataParallel and torch.compile, which wrap each other in either order."""


def _read(path: Path) -> object:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if not zipfile.is_zipfile(path):  # As PyTorch wrote before 1.6, and hubs still serve.
        return torch.load(path, map_location="cpu", weights_only=True)
    with path.open("rb") as file:
        return read_archive(file)


def load_start(path: Path) -> Checkpoint | Weights:
    """What ``--init`` names."""
    if path.is_dir():
        return load_checkpoint(path)
    try:
        content = _read(path)
    except Exception as error:  # Damaged archives and pickles raise nearly anything.
        if is_out_of_memory(error):
            raise MemoryError(f"reading {path}") from error
        if isinstance(error, ImportError | PermissionError):
            raise
        raise ValueError(f"{path} is damaged, or holds more than tensors and plain data") from error
    if isinstance(content, Mapping):
        if {"format", "settings"} <= content.keys():
            return load_checkpoint(path)
        content = content.get("state_dict", content.get("model", content))
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise ValueError(f"{path} is neither a checkpoint of sdc train nor a state dict")
    weights = dict(content)
    for prefix in WRAPPER_PREFIXES:
        consume_prefix_in_state_dict_if_present(weights, prefix)
    return weights


def inherited(
    config: NetworkConfig, fresh: Weights, given: Weights, with_head: bool, origin: str
) -> Weights:
    """``fresh``, with the ``given`` values everywhere, or everywhere but in the last layer."""
    head = set() if with_head else config.head_names()
    # Old files lack the batch counts, and halved ones hold them as floats.
    counts = {
        name: given.get(name, count).long()
        for name, count in fresh.items()
        if name.endswith("num_batches_tracked")
    }
    wanted = {name: tensor for name, tensor in fresh.items() if name not in head}
    found = {
        name: tensor
        for name, tensor in (given | counts).items()
        if name in wanted or not (name in head or name.startswith(AUXILIARY_HEADS))
    }
    try:
        check_tensors(found, wanted, "weights")
    except UnusableError as cause:
        raise ValueError(
            f"{origin} is of another network than --model and -o describe, or is unsound: {cause}"
        ) from None
    weights = fresh | {name: found[name].to(tensor.dtype) for name, tensor in wanted.items()}
    if isinstance(config, LibraryConfig):
        # timm scales some heads by their few outputs, and the large errors would undo the rest.
        for name in sorted(head):
            weights[name] = torch.randn_like(fresh[name]) * NEW_HEAD_STD * (fresh[name].ndim > 1)
    return weights
