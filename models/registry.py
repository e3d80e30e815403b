"""Networks by name, and the one builder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from torch import nn

from sdc_kernels.fusion import fuse, unfuse

from .dpdnet import DPDNetConfig, MobileNetV2Config
from .errors import unknown_name
from .libraries import LIBRARIES
from .network import NetworkConfig
from .psdnet import PSDNetConfig, ResNetConfig
from .sdcnet import SdcNetConfig, SdcUNetConfig


class Entry(NamedTuple):
    """A network, with its paper's counts in millions, as printed there."""

    config: NetworkConfig
    paper_weights: float | None = None
    paper_macs: float | None = None
    images_counted: int = 1
    """How many images the paper's MACs cover."""


_IS = SdcNetConfig(
    widths=(36, 54, 108, 216),
    repeats=(2, 3, 7, 4),
    strides=(2, 2, 2, 2),
    expansion=3,
    stem_width=24,
    stem_stride=2,
    head_width=1024,
    num_classes=1000,
    input_size=224,
)
_IM = replace(_IS, widths=(36, 72, 144, 288))
_M = SdcNetConfig(widths=(36, 36, 66, 72, 96, 150, 300), groups=(12, 6, 3, 3, 3, 3, 3), scr=True)
_DPDNET_IMAGENET = DPDNetConfig(
    widths=(16, 24, 32, 64, 96, 160, 320, 1280),
    repeats=(1, 2, 3, 4, 3, 3, 1, 1),
    strides=(1, 2, 2, 2, 1, 2, 1, 1),
    stem_stride=2,
    num_classes=1000,
    input_size=224,
)

NETWORKS = {
    "sdcnet_s": Entry(SdcNetConfig(), 1.04, 55.12),
    "sdcnet_m": Entry(_M, 1.11, 73.41),
    "sdcnet_l": Entry(SdcNetConfig(widths=(24, 36, 72, 96, 144, 300, 600), groups=4), 2.53, 103.3),
    "sdcnet_s_g1": Entry(SdcNetConfig(groups=(6, 6, 4, 4, 3, 3, 3)), 1.01, 47.92),
    "sdcnet_s_g2": Entry(SdcNetConfig(groups=(4, 4, 3, 3, 2, 2, 2)), 1.38, 62.53),
    "sdcnet_s_g3": Entry(SdcNetConfig(groups=(12, 6, 3, 3, 3, 3, 3)), 1.04, 50.77),
    "sdcnet_is": Entry(_IS, 2.06, 128.69),
    "sdcnet_is_e6": Entry(replace(_IS, expansion=6), 2.87, 231.6),
    "sdcnet_im": Entry(_IM, 2.71, 202.05),
    "sdcnet_im_e6": Entry(replace(_IM, expansion=6), 4.1, 374.65),
    "sdcnet_btd": Entry(SdcUNetConfig(), None, 1562.39, images_counted=155),
    "dpdnet": Entry(DPDNetConfig(), 0.17, 23.7),
    "dpdnet_imagenet": Entry(_DPDNET_IMAGENET),
    "mobilenetv2_cifar": Entry(MobileNetV2Config(), 0.27, 45.7),
    "psdnet50": Entry(PSDNetConfig(), 1.6, 208),
    "resnet50_cifar": Entry(ResNetConfig(), 2.0, 316),
}


def list_models() -> list[str]:
    return list(NETWORKS)


def _named(name: str) -> NetworkConfig:
    library, colon, own_name = name.partition(":")
    if colon and library in LIBRARIES:
        return LIBRARIES[library].named(own_name)
    if colon:
        raise unknown_name("library", library, LIBRARIES)
    if name not in NETWORKS:
        error = unknown_name("model", name, NETWORKS)
        raise ValueError(f"{error}. For other networks, write timm:NAME or torchvision:NAME")
    return NETWORKS[name].config


def get_config(name: str | NetworkConfig, **options: Any) -> NetworkConfig:
    """A named network's config, or the given one, with some fields replaced."""
    return with_options(_named(name) if isinstance(name, str) else name, options)


def with_options(config: NetworkConfig, options: Mapping[str, Any]) -> NetworkConfig:
    valid = [field.name for field in fields(config) if not field.metadata.get("fixed")]
    for option in options:
        if option not in valid:
            raise unknown_name(f"{type(config).__name__} option", option, valid)
    return replace(config, **options)


def create_model(
    name: str | NetworkConfig, num_classes: int | None = None, fused: bool = True, **options: Any
) -> nn.Module:
    """Builds a network from its name or a config. ``options`` replace fields of the config."""
    if num_classes is not None:
        options["num_classes"] = num_classes
    model = get_config(name, **options).build()
    return fuse(model) if fused else unfuse(model)
