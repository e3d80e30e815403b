"""The networks of the SdcNet and the PSDNet and DPDNet papers, and the ``sdc`` command."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .counting import count_macs as count_macs
    from .counting import count_weights as count_weights
    from .dpdnet import DPDNetConfig as DPDNetConfig
    from .dpdnet import MobileNetV2Config as MobileNetV2Config
    from .network import NetworkConfig as NetworkConfig
    from .psdnet import PSDNetConfig as PSDNetConfig
    from .psdnet import ResNetConfig as ResNetConfig
    from .registry import create_model as create_model
    from .registry import get_config as get_config
    from .registry import list_models as list_models
    from .sdcnet import SdcNetConfig as SdcNetConfig
    from .sdcnet import SdcUNetConfig as SdcUNetConfig

# Loaded on first use, so that `sdc --help` need not wait for torch.
_HOMES = {
    "count_macs": "counting",
    "count_weights": "counting",
    "DPDNetConfig": "dpdnet",
    "MobileNetV2Config": "dpdnet",
    "NetworkConfig": "network",
    "PSDNetConfig": "psdnet",
    "ResNetConfig": "psdnet",
    "create_model": "registry",
    "get_config": "registry",
    "list_models": "registry",
    "SdcNetConfig": "sdcnet",
    "SdcUNetConfig": "sdcnet",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
