"""Recipes, and the flags that override them."""

import math

import pytest
from sdc_models.settings import new_settings


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("sdcnet_m", (300, 128, "cosine", True, False)),
        ("sdcnet_im_e6", (90, 384, "cosine", True, False)),
        ("dpdnet", (300, 128, "step", False, True)),
        ("mobilenetv2_cifar", (300, 128, "step", False, True)),
        ("psdnet50", (300, 128, "step", False, True)),
        ("resnet50_cifar", (300, 128, "step", False, True)),
        ("sdcnet_btd", (30, 8, "cosine", True, False)),
    ],
)
def test_each_papers_recipe_is_the_default(model, expected):
    s, _ = new_settings({"model": model, "dataset": "CIFAR-10", "data": "."}, None)
    assert (s.epochs, s.batch_size, s.schedule, s.nesterov, s.normalise) == expected
    assert (s.lr, s.momentum, s.weight_decay, s.pad, s.flip) == (0.1, 0.9, 1e-4, 4, True)
    rates = [s.learning_rate(epoch / 300) for epoch in (0, 100, 150, 225, 300)]
    cosine = [0.1, 0.075, 0.05, 0.05 * (1 - math.sqrt(0.5)), 0]
    assert rates == pytest.approx(
        cosine if s.schedule == "cosine" else [0.1, 0.1, 0.01, 1e-3, 1e-3]
    )


def test_flags_override_the_recipe_and_the_network():
    options = {"width": "1.5", "multiplier": "2"}
    settings, config = new_settings({"model": "dpdnet", "epochs": 7, "options": options}, None)
    assert (settings.epochs, settings.flip, config.width, config.multiplier) == (7, False, 1.5, 2)
    _, config = new_settings({"options": {"successive": "False", "groups": "2"}}, None)
    assert (config.successive, config.groups) == (False, 2)


def test_the_recipe_for_fine_tuning():
    flags = {"model": "timm:test_efficientnet", "dataset": ".", "pretrained": True}
    s, _ = new_settings(flags, None)
    assert (s.optimizer, s.epochs, s.batch_size, s.min_crop) == ("adamw", 10, 32, 0.5)
    rates = [s.learning_rate(step / 100, 1 / 100) for step in range(100)]
    assert rates[0] == pytest.approx(1e-4) and rates[50] == pytest.approx(5e-4)
    assert rates[:10] == sorted(rates[:10]) and rates[9:] == sorted(rates[9:], reverse=True)
    assert new_settings(flags | {"head_only": True}, None)[0].lr == 1e-2
    assert new_settings(flags | {"model": "timm:test_convnext"}, None)[0].lr == 1e-4
