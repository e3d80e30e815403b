"""Other people's depthwise models, as the benchmarks run them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchvision.ops import FrozenBatchNorm2d

BOTH_LAYOUTS = "eager-nhwc", "eager-nchw"


class Family(NamedTuple):
    name: str
    batch: int = 16
    """In training."""
    options: dict[str, Any] | None = None
    shape: tuple[int, ...] = (3, 224, 224)
    peers: tuple[str, ...] = BOTH_LAYOUTS

    def workload(self, kind: Any, batch: int) -> Any:
        return kind(self.name, batch, self.options or {}, self.shape)


NCHW = BOTH_LAYOUTS[1:]
B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
TUNED = {
    "quartznet": Family("sequence_models:quartznet", 32, shape=(64, 256), peers=NCHW),
    "eegnet": Family("sequence_models:eegnet", 64, shape=(1, 64, 256)),
    "ghostnetv2_100": Family("timm:ghostnetv2_100"),
    # PyTorch itself crashes on these two in channels-last.
    "mobileone_s0": Family("timm:mobileone_s0", peers=NCHW),
    "fastvit_t8": Family("timm:fastvit_t8", peers=NCHW),
    "hf_mobilenet_v2": Family("transformers:mobilenet_v2"),
    "hf_efficientnet_b0": Family("transformers:efficientnet", options=B0),
    "lraspp": Family(
        "torchvision:lraspp_mobilenet_v3_large", 8, {"weights_backbone": None}, (3, 320, 320)
    ),
    "repvit_m0_9": Family("timm:repvit_m0_9"),
    "mobilenet_v3_frozen_norms": Family(
        "torchvision:mobilenet_v3_large", options={"norm_layer": FrozenBatchNorm2d}
    ),
    "convnext_atto": Family("timm:convnext_atto"),
    "inception_next_atto": Family("timm:inception_next_atto"),
}
# Nothing was tuned on these.
UNTUNED = {
    name: Family(f"timm:{name}")
    for name in (
        *("rexnet_100", "hardcorenas_a", "lcnet_100", "tinynet_b", "spnasnet_100"),
        *("semnasnet_100", "repghostnet_100", "ghostnet_100", "tf_efficientnetv2_b0", "starnet_s1"),
        *("ese_vovnet19b_dw", "hgnetv2_b0", "convnextv2_atto", "mobilevit_xxs", "mobilevitv2_050"),
        *("edgenext_xx_small", "efficientvit_b0", "efficientformerv2_s0"),
    )
}
FAMILIES = TUNED | UNTUNED
