"""CPU speed and memory against the fastest peer: ``pytest benchmarks/cpu -k SUITE``."""

from __future__ import annotations

from typing import Any

import pytest
import sdc_models
from conftest import Race
from families import FAMILIES, TUNED
from random_chains import RandomChain
from workloads import BareOp, Inference, Training

BATCHES = {32: 128, 224: 32, 240: 8}
NETWORKS = {
    name: BATCHES[sdc_models.get_config(name).input_size] for name in sdc_models.list_models()
}
DROP_IN = [
    *(f"torchvision:{name}" for name in ("mobilenet_v2", "mnasnet1_0", "mobilenet_v3_large")),
    *(f"torchvision:{name}" for name in ("efficientnet_b0", "shufflenet_v2_x1_0")),
    # Nothing was tuned on these.
    *(f"timm:{name}" for name in ("mobilenetv4_conv_small", "fbnetc_100", "tf_efficientnet_lite0")),
]
OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("sdcnet_s", {"successive": False}),
    ("sdcnet_s", {"reorder": "none"}),
    ("sdcnet_s", {"reorder": "random"}),
    ("sdcnet_s", {"pool": "max"}),
    ("sdcnet_s", {"stride_in": "expand"}),
    ("sdcnet_s", {"kernel_size": 5}),
    ("sdcnet_s", {"kernel_size": 7}),
    ("sdcnet_s", {"merge": "none", "strided_merge": "none"}),
    ("sdcnet_s", {"strided_merge": "add"}),
    ("dpdnet", {"multiplier": 1}),
    ("dpdnet", {"width": 4.0}),
]
# The layers of SdcNet-S and -IS, DPDNet and PSDNet50.
OPS = [
    *(
        BareOp("successive", 128, *shape)
        for shape in [(144, 32), (144, 32, 2), (216, 16), (432, 8), (576, 8, 2), (900, 4)]
    ),
    *(BareOp("successive", 32, *shape) for shape in [(108, 56, 2), (324, 14)]),
    *(
        BareOp("multiplier", 128, *shape, 6)
        for shape in [(32, 32, 1), (24, 32, 2), (32, 16, 1), (64, 16, 2), (96, 8, 1)]
    ),
    *(BareOp("multiplier", 128, *shape, 4) for shape in [(32, 32, 1), (64, 16, 1), (128, 8, 1)]),
    *(
        BareOp("reorder", 128, 6 * width, size, 1, width, 3)
        for width, size in [(24, 32), (36, 16), (72, 8), (96, 8), (150, 4)]
    ),
    *(
        BareOp("reorder", 32, 3 * width, size, 1, width, 3)
        for width, size in [(54, 28), (108, 14), (216, 7)]
    ),
]
DEPLOYED = [
    *(
        (name, batch)
        for name in ("sdcnet_s", "sdcnet_m", "sdcnet_l", "dpdnet", "sdcnet_is")
        for batch in (1, 100)
    ),
    *((name, batch) for name in ("psdnet50", "torchvision:mobilenet_v2") for batch in (1, 100)),
    *((f"torchvision:{name}", 1) for name in ("mobilenet_v3_large", "efficientnet_b0")),
    ("sdcnet_btd", 155),
]


@pytest.mark.parametrize(("name", "batch"), [*NETWORKS.items(), ("sdcnet_s", 32), ("sdcnet_s", 8)])
def test_training(race: Race, name: str, batch: int) -> None:
    race(Training(name, batch), memory=True)


@pytest.mark.parametrize(
    ("name", "batch"), [("sdcnet_s", 128), ("psdnet50", 128), ("torchvision:mobilenet_v2", 32)]
)
def test_training_avx2(race: Race, name: str, batch: int) -> None:
    race(Training(name, batch), avx2=True)


@pytest.mark.parametrize(("name", "batch"), [("sdcnet_s", 128)])
def test_training_one_thread(race: Race, name: str, batch: int) -> None:
    race(Training(name, batch), threads=1)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options(race: Race, name: str, options: dict[str, Any]) -> None:
    race(Training(name, 32, options), memory=True)


@pytest.mark.parametrize("name", DROP_IN)
def test_drop_in(race: Race, name: str) -> None:
    race(Training(name, 32), memory=True)


@pytest.mark.parametrize("op", OPS, ids=lambda op: "-".join(map(str, vars(op).values())))
def test_ops(race: Race, op: BareOp) -> None:
    race(op, ["fused-nhwc", "fused-nchw", "eager-nhwc", "eager-nchw"], turn_seconds=0.04)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("name", "batch"), DEPLOYED)
def test_frozen(race: Race, name: str, batch: int, threads: int) -> None:
    race(Inference(name, batch), ["frozen", "onnxruntime", "openvino"], threads)


@pytest.mark.parametrize(("name", "batch"), [*DEPLOYED[:9], ("sdcnet_btd", 155)])
def test_eval(race: Race, name: str, batch: int) -> None:
    race(Inference(name, batch), threads=1)


@pytest.mark.parametrize("index", range(200))
def test_random(race: Race, request: pytest.FixtureRequest, index: int) -> None:
    chain = RandomChain.draw(request.config.getoption("--seed"), index)
    race.row["case"] = f"{index} {chain}"
    race(chain, chain.contenders(), turn_seconds=0.015)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(race: Race, name: str) -> None:
    family = FAMILIES[name]
    race(family.workload(Training, family.batch), ["fused", *family.peers], memory=name in TUNED)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("name", FAMILIES)
def test_families_frozen(race: Race, name: str, batch: int) -> None:
    family = FAMILIES[name]
    race(family.workload(Inference, batch), ["frozen", *family.peers], turn_seconds=0.04)
