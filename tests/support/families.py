"""Narrow members of the model families that users fuse."""

import timm
import torch
from torch import nn
from torchvision import models
from twins import randomise


def _efficientnet():
    config = models.efficientnet.MBConvConfig
    stages = [config(1, 3, 1, 8, 8, 1), config(4, 3, 2, 8, 16, 2), config(4, 5, 2, 16, 24, 2)]
    return models.EfficientNet(stages, 0.2, 0.5, num_classes=5)


def _timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


FAMILIES = {
    "torchvision MobileNetV2": lambda: models.mobilenet_v2(num_classes=5, width_mult=0.25),
    "torchvision MobileNetV3": lambda: models.mobilenet_v3_small(num_classes=5, width_mult=0.5),
    "torchvision MNASNet": lambda: models.MNASNet(0.25, num_classes=5),
    "torchvision ShuffleNetV2": lambda: models.shufflenet_v2_x0_5(num_classes=5),
    "torchvision EfficientNet": _efficientnet,
    "timm MobileNetV2": _timm("mobilenetv2_035"),
    "timm MobileNetV3, same padding": _timm("tf_mobilenetv3_small_075"),
    "timm MobileNetV4": _timm("mobilenetv4_conv_small_035"),
    "timm MNASNet": _timm("mnasnet_small"),
    "timm EfficientNet, drop path": _timm("test_efficientnet", drop_path_rate=0.5),
}


def settled(model, x):
    """Sets running statistics near those of `x`, so that eval neither fades nor blows up."""
    norms = [m for m in randomise(model).modules() if isinstance(m, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1.0
        model.train()(x)
        for norm in norms:
            norm.momentum = 0.1
            norm.running_var.mul_(torch.rand_like(norm.running_var) + 1).add_(0.05)
    return model
