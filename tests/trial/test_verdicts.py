"""What users get from a trial, and that they get nothing else."""

import copy
import gc
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from comparison import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import sdc_kernels as sk
from sdc_kernels.chain.call import is_channels_last
from sdc_kernels.runtime import backends
from sdc_kernels.runtime.trial import device, records

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this", "ignore:running in plain")
BATCH = 6


def block():
    """A new one has new chains, and so remembers nothing by itself."""
    conv = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
    return sk.fuse(nn.Sequential(conv, nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)))


def images(batch=BATCH, size=6):
    return torch.randn(batch, 8, size, size)


def outcome(model=None, x=None):
    (part,) = sk.explain(model or block(), images() if x is None else x).parts
    return part.reason


def assert_trains_like_plain(model, run=lambda model, x: model(x)):
    plain, x = sk.unfuse(copy.deepcopy(model)), images()
    found, wanted = x.clone().requires_grad_(), x.clone().requires_grad_()
    for each, given in (model, found), (plain, wanted):
        run(each, given).square().sum().backward()
    assert_close(found.grad, wanted.grad)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    for ours, theirs in zip(model.buffers(), plain.buffers(), strict=True):
        assert_close(ours, theirs)


def raising(error, when=lambda call: True):
    def before(call):
        if when(call):
            raise error

    return before


def is_real_size(call):
    return call.shapes[0].batch == BATCH


def doubling(which):
    return lambda call, name, tensor: tensor * 2 if name == which else tensor


def test_right_and_fast_kernels_are_kept_and_tried_once(rigged):
    model = block()
    model(images())
    assert rigged.batches[0] == 4
    rigged.batches.clear()
    model(images()), block()(images()), model(images(BATCH + 1))
    assert rigged.batches == [BATCH, BATCH, BATCH + 1]
    assert outcome(model) == "Rigged 1.0"


def test_wrong_kernels_give_plain_results_one_warning_and_a_reason(rigged):
    rigged.spoil = doubling("gradient 1")
    with pytest.warns(UserWarning, match="wrong results") as caught:
        assert_trains_like_plain(block())
        block()(images(size=5))
    assert sum("running in plain" in str(w.message) for w in caught) == 1
    assert "the gradient of link 0's parameters is off by" in outcome()


def test_kernels_that_are_wrong_only_at_the_real_size_are_caught(rigged):
    rigged.spoil = lambda call, name, tensor: tensor * (1 + is_real_size(call))
    with pytest.warns(UserWarning, match="at the real size"):
        assert_trains_like_plain(block())
    assert "wrong results" in outcome(x=images(64).requires_grad_())


def test_the_functions_are_tried_too(rigged):
    rigged.spoil, x, weight = doubling("output"), images(), torch.randn(8, 1, 3, 3)
    with pytest.warns(UserWarning, match="output 0 is off"):
        y = sk.functional.depthwise_conv2d(x, weight)
    assert torch.equal(y, torch.conv2d(x, weight, padding=1, groups=8))


@pytest.mark.parametrize(("time", "reason"), [(3, "3.0x as fast"), (1.03, "Rigged")])
def test_plain_is_kept_quietly_if_it_is_clearly_faster(rigged, time, reason):
    rigged.time = time
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_trains_like_plain(block())
    assert reason in outcome() and not any("running in plain" in str(w.message) for w in caught)


def test_a_size_twice_as_large_is_raced_but_not_checked_again(rigged):
    outcome()
    rigged.time, rigged.batches = 2, []
    assert "2.0x as fast" in outcome(x=images(2 * BATCH))
    assert set(rigged.batches) == {2 * BATCH}
    assert outcome() == "Rigged 1.0"


def test_ever_new_sizes_take_few_checks(rigged, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model = sk.fuse(nn.Sequential(*(nn.Conv2d(2, 2, 3, 2, 1, groups=2) for _ in range(4))))
    with torch.no_grad():
        for height in range(300, 428):
            model(torch.zeros(5, 2, height, 1))
    # Five maps have five kinds of height each, and a check takes two samples.
    assert 5 <= rigged.batches.count(4) / 2 <= 5 * 5


def test_resizing_to_a_new_size_of_the_same_kind_takes_no_new_check(rigged, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    for side in 17, 19:
        resize = nn.Upsample(side, mode="bilinear")
        assert outcome(sk.fuse(nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), resize))) == "Rigged 1.0"
    assert rigged.batches.count(4) == 2


def test_deterministic_algorithms_skip_the_race_but_not_the_check(rigged, monkeypatch):
    rigged.time = 3
    assert "as fast" in outcome()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert outcome() == "Rigged 1.0"
    rigged.spoil = doubling("output")
    with pytest.warns(UserWarning, match="wrong results"):
        block()(images(size=5))


def _other_tf32(rigged, model, x):
    torch.backends.cudnn.allow_tf32 = True
    return model(x)


def _other_version(rigged, model, x):
    rigged.version = "Rigged 2.0"
    return model(x)


CHANGES = {
    "dtype": lambda rigged, model, x: model.bfloat16()(x.bfloat16()),
    "autocast": lambda rigged, model, x: torch.autocast("cpu")(model)(x),
    "layout": lambda rigged, model, x: model(x.contiguous(memory_format=torch.channels_last)),
    "gradients": lambda rigged, model, x: model(x.requires_grad_()),
    "alignment": lambda rigged, model, x: model(images(size=8)),
    "tf32": _other_tf32,
    "version": _other_version,
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_kernels_get_a_check_of_their_own(rigged, change):
    outcome()
    rigged.spoil = doubling("output")
    with pytest.warns(UserWarning, match="wrong results"):
        CHANGES[change](rigged, block(), images())


def test_another_gpu_model_gets_a_check_of_its_own(rigged, monkeypatch):
    outcome()
    rigged.spoil = doubling("output")
    monkeypatch.setattr(device, "model_of", lambda place: "another")
    with pytest.warns(UserWarning, match="wrong results"):
        block()(images())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gradients_reach_the_kernels_only_as_they_did_in_the_trial(rigged, layout):
    seen, backward = set(), rigged.backward
    rigged.backward = lambda *args: (
        seen.add(tuple(map(is_channels_last, args[-1]))) or backward(*args)
    )
    layer, x = sk.SuccessiveDepthwiseConv2d(8), images().contiguous(memory_format=layout)
    plain = sk.unfuse(copy.deepcopy(layer))
    for grad in images(), images().contiguous(memory_format=torch.channels_last):
        for each in layer, plain:
            each(x)[0].backward(grad)
    assert seen == {(layout == torch.channels_last,) * 2}
    assert_close(layer.first.conv.weight.grad, plain.first.conv.weight.grad)
    assert layer.second.conv.weight.grad is None


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError, ValueError])
def test_a_trial_frees_its_tensors_without_the_garbage_collector(rigged, error):
    seen = []

    def spoil(call, name, tensor):
        seen.append(weakref.ref(tensor))
        if error and is_real_size(call) and threading.current_thread().name != "MainThread":
            raise error
        return tensor

    rigged.spoil, model = spoil, block()
    gc.disable()
    try:
        model(images())
        assert seen and not any(ref() is not None for ref in seen)
    finally:
        gc.enable()


def test_a_forced_back_end_takes_no_trial(rigged, monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", ("rigged",))
    with sk.use_backend("rigged"):
        block()(images())
    assert rigged.batches == [BATCH]


@pytest.mark.parametrize("time", [0.5, 2], ids=["fused", "plain"])
def test_a_trial_leaves_no_trace(rigged, monkeypatch, time):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    rigged.time, model, x = time, block(), images()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        model(x)
        first = len(packed)
        model(x)
    assert len(packed) == 2 * first
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()
    assert all(p.grad is None for p in model.parameters())
    assert model[1].num_batches_tracked == 2 and torch.backends.cudnn.benchmark
    assert_close(model[1].running_mean, 0.19 * model[0](x).mean((0, 2, 3)))


def test_a_later_process_only_builds_the_kernels(rigged, restart):
    rigged.time = 2
    reason = outcome()
    restart()
    rigged.time, rigged.batches = 0.5, []
    assert outcome() == reason and rigged.batches == [4]


def test_a_later_process_never_runs_kernels_that_were_wrong(rigged, restart):
    rigged.spoil = doubling("output")
    for _ in range(2):
        restart()
        rigged.batches.clear()
        with pytest.warns(UserWarning, match="wrong results"):
            block()(images())
    assert rigged.batches == []


def test_a_missing_compiler_counts_only_in_its_own_process(rigged, restart):
    """As when two images share a home folder."""
    for has_compiler in False, True, False, True:
        restart()
        rigged.before = raising(
            RuntimeError("Failed to find C compiler"), lambda _, h=has_compiler: not h
        )
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_trains_like_plain(block())
        assert sum("C compiler" in str(w.message) for w in caught) == (not has_compiler)
        assert ("failed to build" in outcome()) == (not has_compiler)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"7", b'["0", {}]', b'{"a": 1, "b": 2}'])
def test_damaged_records_cost_a_new_trial(rigged, restart, tmp_path, damage):
    outcome()
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(damage)
    restart()
    rigged.time = 2
    assert "2.0x as fast" in outcome()
    restart()
    rigged.time = 3
    assert "2.0x as fast" in outcome()


def test_a_cache_that_cannot_be_written_is_done_without(rigged, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert outcome() == "Rigged 1.0"


def test_records_go_to_the_users_cache_folder(rigged, monkeypatch, tmp_path):
    monkeypatch.delenv("SDC_KERNELS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    outcome()
    assert [path.suffix for path in (tmp_path / "sdc_kernels").iterdir()] == [".json"] * 2


@pytest.mark.parametrize(
    ("during_race", "theirs", "reason"),
    [(True, [4.0, 1.0], "4.0x as fast"), (False, ["they saw a fault", "there"], "they saw")],
)
def test_the_rank_that_finishes_first_decides(rigged, monkeypatch, during_race, theirs, reason):
    asked, read = [], records.read
    monkeypatch.setattr(records, "read", lambda key: asked.append(key) or read(key))
    rigged.before = lambda call: (
        is_real_size(call) == during_race and records.write(asked[-1], theirs)
    )
    assert reason in outcome()


def test_no_trial_runs_during_capture(rigged, monkeypatch):
    model, capturing = block(), [True]
    monkeypatch.setattr(device, "is_capturing", lambda place: capturing[0])
    with pytest.warns(UserWarning, match="run one step first"):
        model(images())
    assert rigged.batches == []
    capturing[0] = False
    model(images())
    capturing[0], rigged.batches = True, []
    model(images()), block()(images())
    assert rigged.batches == [BATCH, BATCH]


def test_a_check_that_runs_out_of_memory_is_repeated_at_another_size(rigged):
    rigged.before = raising(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.warns(UserWarning, match="could not be checked: OutOfMemoryError"):
        assert_trains_like_plain(block())
        outcome()
    rigged.before = lambda call: None
    assert outcome(x=images(2)) == "Rigged 1.0"


def test_the_kernels_are_kept_where_a_race_would_not_fit(rigged, monkeypatch, restart):
    rigged.time = 2
    with monkeypatch.context() as patch:
        patch.setattr(device, "free_bytes", lambda place: 100_000)
        assert outcome() == "Rigged 1.0" and rigged.batches.count(BATCH) == 1
    restart()
    on_trial = lambda call: threading.current_thread() is not threading.main_thread()  # noqa: E731
    rigged.before = raising(torch.OutOfMemoryError(), lambda c: is_real_size(c) and on_trial(c))
    assert outcome() == "Rigged 1.0"
    restart()
    rigged.before = lambda call: None
    assert "2.0x as fast" in outcome()


def test_a_fault_that_ends_cuda_is_avoided_by_the_next_process(rigged, monkeypatch, restart):
    rigged.before = raising(RuntimeError("an illegal memory access"))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Start again"):
        patch.setattr(device, "is_lost", lambda place: True)
        block()(images())
    restart()
    rigged.batches.clear()
    with pytest.warns(UserWarning, match="illegal memory access"):
        block()(images())
    assert rigged.batches == []


@pytest.mark.parametrize("time", [0.5, 2], ids=["fused", "plain"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint(rigged, reentrant, time):
    """A reentrant one first meets the differentiable call during backward."""
    rigged.time = time
    assert_trains_like_plain(block(), lambda m, x: checkpoint(m, x, use_reentrant=reentrant))
    assert ("as fast" if time > 1 else "Rigged") in outcome(x=images().requires_grad_())


def test_a_first_call_in_inference_mode(rigged):
    with torch.inference_mode():
        model = block()
        model(images())
        assert outcome(model) == "Rigged 1.0" and model[1].num_batches_tracked == 1


@pytest.mark.parametrize("spoilt", ["nothing", "output"])
def test_a_frozen_model(rigged, spoilt):
    rigged.spoil, model, x = doubling(spoilt), sk.unfuse(block()).eval(), images()
    frozen = sk.freeze(model, x)
    assert_close(frozen(x), model(x))
    assert (outcome(frozen) == "Rigged 1.0") == (spoilt == "nothing")


@pytest.mark.parametrize("spoilt", ["nothing", "gradient 0"])
def test_the_trial_runs_while_torch_compile_traces(rigged, spoilt):
    rigged.spoil = doubling(spoilt)
    model, x = block(), images().requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    assert_close(compiled(x), sk.unfuse(copy.deepcopy(model))(x))
    assert 4 in rigged.batches and model[1].num_batches_tracked == 1
    rigged.batches.clear()
    compiled(x)
    assert rigged.batches == [BATCH] * (spoilt == "nothing")
    assert ("wrong results" in outcome(x=x)) == (spoilt != "nothing")


def test_threads_share_one_trial(rigged, restart, monkeypatch, tmp_path):
    block()(images())
    alone, rigged.batches = len(rigged.batches), []
    restart()
    monkeypatch.setenv("SDC_KERNELS_CACHE", str(tmp_path / "other"))
    threads = [threading.Thread(target=block(), args=[images()]) for _ in range(3)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert len(rigged.batches) == alone + 2


def test_triton_passes_on_the_interpreter_or_the_gpu(restart, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(backends.BY_DEVICE, "cpu", "triton")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    place = "cuda" if torch.cuda.is_available() else "cpu"
    assert outcome(block().to(place), images(size=4).to(place)).startswith("Triton")
