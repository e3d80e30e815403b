"""The pool of large buffers. What it does at exit is in test_process.py."""

import contextlib
import resource
from pathlib import Path

import pytest
import torch
from comparison import assert_close

import sdc_kernels as sk
from sdc_kernels.cpu import isa, pool

MB = 1 << 20


def test_the_pool_is_bounded_and_can_be_released():
    sk.release_workspace()
    in_use, largest = pool.usage().lent, 0
    for step in range(200):
        size = pool.SMALLEST * (1 + step * 7 % 40)
        largest = max(largest, size)
        pool.empty((size,), torch.uint8)
        assert 0 < pool.usage().idle <= 2 * (in_use + 2 * largest)
    sk.release_workspace()
    assert pool.usage().idle == 0


def test_pooled_memory_is_not_reused_while_a_view_lives():
    first = pool.empty((pool.SMALLEST,), torch.float32).fill_(1)[5:9].numpy()
    pool.empty((pool.SMALLEST,), torch.float32).fill_(2)
    assert first.tolist() == [1] * 4


def test_large_outputs_are_ordinary_tensors(tmp_path):
    x = torch.randn(8, 16, 32, 32, requires_grad=True)
    with sk.use_backend("cpu"):
        y = sk.functional.depthwise_conv2d(x, torch.ones(16, 1, 1, 1))
    y.relu_().sum().backward()
    assert_close(x.grad, (x > 0).float())
    torch.save(y.detach(), tmp_path / "y.pt")
    assert torch.equal(torch.load(tmp_path / "y.pt"), y)
    assert torch.equal(y.detach().share_memory_(), x.relu())


@contextlib.contextmanager
def room_for(size):
    sk.release_workspace()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        sk.release_workspace()


def test_idle_buffers_make_room(monkeypatch):
    monkeypatch.setattr(pool, "POISON", False)
    with room_for(900 * MB):
        for size in 400 * MB, 600 * MB:
            assert pool.empty((size,), torch.uint8).numel() == size
        with pytest.raises(MemoryError, match="1,048,576,000 bytes"):
            pool.empty((1000 * MB,), torch.uint8)


def test_the_spare_ends_of_lent_buffers_make_room(monkeypatch):
    monkeypatch.setattr(pool, "POISON", False)
    with room_for(900 * MB):
        pool.empty((600 * MB,), torch.uint8)
        kept = pool.empty((300 * MB + 1,), torch.uint8)
        kept[-1] = 7
        assert pool.empty((500 * MB,), torch.uint8).numel() == 500 * MB
        assert kept[-1] == 7


@pytest.mark.parametrize(
    ("shape", "bits", "channels_last"),
    [
        ((0,), 8, False),
        ((-1,), 8, False),
        ((2**40,) * 2, 8, False),
        ((4,), 3, False),
        ((4,), 8, True),
    ],
)
def test_a_bad_request_is_refused(shape, bits, channels_last):
    with pytest.raises((ValueError, MemoryError)):
        isa.host().lend(shape, 1, bits, channels_last)
