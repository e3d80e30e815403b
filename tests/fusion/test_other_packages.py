"""`fuse` with transformers, accelerate and Lightning. Run with `-m packages`."""

import copy

import pytest
import torch
from comparison import assert_close
from families import settled
from twins import assert_step_matches, chains_run_by, image, plain_convs, plain_twin, small_network

import sdc_kernels as sk

pytestmark = [pytest.mark.packages, pytest.mark.usefixtures("never_loses")]
SMALL = {
    "MobileNetV1": {"depth_multiplier": 0.25},
    "MobileNetV2": {"depth_multiplier": 0.35},
    "EfficientNet": {"width_coefficient": 0.5, "depth_coefficient": 0.5, "hidden_dim": 640},
}


@pytest.mark.parametrize("name", SMALL)
def test_transformers(name):
    import transformers

    config = getattr(transformers, f"{name}Config")(**SMALL[name], initializer_range=0.3)
    x = torch.randn(4, 3, 64, 64)
    plain = settled(getattr(transformers, f"{name}ForImageClassification")(config), x).eval()
    model, frozen = sk.fuse(copy.deepcopy(plain)), sk.freeze(plain, pixel_values=x)
    with torch.no_grad():
        expected = plain_twin(plain)(x.double()).logits
        for network in model, frozen, frozen:
            assert_close(network(pixel_values=x).logits, expected, tolerance=1e-4)
        assert plain_convs(lambda: model(pixel_values=x)) == 0
        assert len(chains_run_by(model)) == 1

    exact = plain_twin(model.train().double())
    with sk.use_backend("reference"):
        assert_step_matches(
            model,
            x.double(),
            twin=exact,
            run=lambda x: model(x).logits,
            twin_run=lambda x: exact(x).logits,
            tolerance=1e-8,
        )


def test_accelerate_with_mixed_precision():
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model, x = accelerator.prepare(sk.fuse(small_network())), image(3)
    accelerator.backward(model(x).square().mean())
    assert plain_convs(model, x) == 0

    average = copy.deepcopy(model).eval()
    for parameter in average.parameters():
        parameter.data.mul_(0.5)
    plain = small_network().eval()
    plain.load_state_dict(average.state_dict())
    assert_close(average(x), plain(x), tolerance=0.03)
    assert_close(sk.freeze(average, x)(x), plain(x), tolerance=0.03)
    assert "7 of 7 convs run fused" in sk.explain(model, x)

    unwrapped = accelerator.unwrap_model(average, keep_fp32_wrapper=False)
    assert_close(unwrapped(x), plain(x))
    assert plain_convs(unwrapped, x) == 0


def test_lightning_with_weight_averaging():
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = small_network()

        def forward(self, x):
            return self.network(x)

        def training_step(self, x):
            return self(x).square().mean()

        def validation_step(self, x):
            self.log("loss", self(x).square().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    results = []
    for prepare in sk.fuse, sk.unfuse:
        torch.manual_seed(0)
        task, loader = prepare(Task()), torch.utils.data.DataLoader(torch.randn(10, 3, 6, 5), 4)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, callbacks=WeightAveraging(), **quiet
        )
        trainer.fit(task, loader, loader)
        results.append((task, trainer.callback_metrics["loss"]))
    (fused, loss), (plain, expected) = results
    assert chains_run_by(fused)
    assert_close(loss, expected)
    for name, wanted in plain.state_dict().items():
        assert_close(fused.state_dict()[name], wanted, name, floor=0.01)
