"""Pretrained networks' preprocessing, against that of their own libraries."""

import dataclasses

import pytest
import timm
import torch
import torchvision
from PIL import Image
from sdc_models import get_config
from sdc_models.data.crops import CropPreprocessing
from sdc_models.data.split import Augmentation
from sklearn.datasets import load_sample_image

SMALL = CropPreprocessing(
    8, False, (0.0,) * 3, (1.0,) * 3, resize=10, squash=False, interpolation="bilinear"
)


def own_transform(model):
    library, name = model.split(":")
    if library == "torchvision":
        return torchvision.models.get_model_weights(name).DEFAULT.transforms()
    entry = timm.models.get_pretrained_cfg(name).to_dict()
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=entry))


@pytest.mark.parametrize(
    "model",
    [
        "timm:mobilenetv2_100.ra_in1k",
        "timm:mobilevit_xxs.cvnets_in1k",
        "timm:convnext_tiny.in12k_ft_in1k_384",
        "torchvision:mobilenet_v2",
        "torchvision:efficientnet_b1",
    ],
)
def test_a_photograph_is_prepared_as_its_library_does_it(model):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    preprocessing = CropPreprocessing.of(get_config(model), grey=False)
    for image in photo, photo.transpose(Image.Transpose.ROTATE_90):
        image.save("photo.bmp")
        (found,) = preprocessing(preprocessing.read(["photo.bmp"]))
        torch.testing.assert_close(found, own_transform(model)(image))


@pytest.mark.parametrize(
    ("former", "size", "mean"),
    [
        ("xception", 299, 0.5),
        ("xception.tf_in1k", 299, 0.5),
        ("mobilenetv3_large_100_miil", 224, 0),
    ],
)
def test_a_former_name_in_timm_gets_the_preprocessing_of_its_weights(former, size, mean):
    preprocessing = CropPreprocessing.of(get_config(f"timm:{former}"), grey=False)
    assert (preprocessing.size, preprocessing.mean) == (size, (mean,) * 3)


def test_a_long_image_keeps_its_middle_within_the_stated_bytes():
    strip = Image.new("RGB", (3000, 20))
    strip.paste("white", (1485, 0, 1515, 20))
    strip.save("strip.png")
    (kept,) = SMALL.read(["strip.png"])
    assert kept.shape == (3, 10, 15) and kept.numel() == SMALL.bytes_kept and kept.min() == 255
    assert dataclasses.replace(SMALL, squash=True).read(["strip.png"])[0].shape == (3, 10, 10)


def test_crops_depend_on_their_generator_alone():
    ramp = torch.arange(100, dtype=torch.uint8).view(1, 1, 10, 10).expand(40, -1, -1, -1)

    def drawn(seed, flip=True, min_crop=0.5):
        return SMALL(ramp, Augmentation(0, flip, torch.Generator().manual_seed(seed), min_crop))

    before, first = torch.get_rng_state(), drawn(0)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert torch.equal(drawn(0), first) and not torch.equal(drawn(1), first)
    assert first.shape == (40, 3, 8, 8) and len(first.unique(dim=0)) > 20
    assert 10 < (first[:, 0, 0, 0] > first[:, 0, 0, -1]).sum() < 30
    assert torch.equal(drawn(0, flip=False, min_crop=1), SMALL(ramp))
