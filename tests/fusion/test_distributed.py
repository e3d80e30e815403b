"""DDP, FSDP2 and synchronised norms on two gloo ranks. One pair of processes runs every check."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from comparison import assert_close
from torch import nn
from twins import assert_same_state, plain_convs, plain_twin, small_network

import sdc_kernels as sk


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return model(x)


def check_ddp(model, x):
    ours, exact = map(nn.parallel.DistributedDataParallel, (model, plain_twin(model)))
    assert_close(train(ours, x), train(exact, x.double()))
    assert_same_state(ours, exact)
    assert plain_convs(ours, x) == 0


def check_fsdp(model, x):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    expected = train(nn.parallel.DistributedDataParallel(plain_twin(model)), x.double())
    for inner in [], [1, 2]:
        sharded = copy.deepcopy(model)
        sharded.eval()(x)
        for module in *(sharded[index] for index in inner), sharded.train():
            fully_shard(module, mesh=mesh)
        assert_close(train(sharded, x), expected)
        assert plain_convs(sharded, x) == (1 if inner else 0)  # The dense stem is then alone.


class WholeBatchNorm(nn.BatchNorm2d):
    """Synchronises through gloo, where PyTorch's SyncBatchNorm needs GPUs."""

    def forward(self, x):
        batches = [torch.empty(x.shape, dtype=x.dtype) for _ in range(2)]
        dist.all_gather(batches, x.contiguous())
        return super().forward(torch.cat(batches)).chunk(2)[dist.get_rank()]


def check_synchronised_norms(model, x, whole):
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    # Its refusal shows that it is called, and not replaced by this rank's own statistics.
    with pytest.raises(ValueError, match="SyncBatchNorm expected input tensor to be on"):
        converted(x)

    exact = plain_twin(model)
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, WholeBatchNorm(norm.num_features))
    model.load_state_dict(exact.state_dict())
    with torch.no_grad():
        assert_close(model(x), exact(whole.double()).chunk(2)[dist.get_rank()])
    assert_same_state(model, exact)


def run_rank(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    whole = torch.randn(6, 3, 6, 5)
    x = whole.chunk(2)[rank]
    with sk.use_backend("cpu"):
        check_ddp(sk.fuse(small_network()), x)
        check_fsdp(sk.fuse(small_network()), x)
        check_synchronised_norms(sk.fuse(small_network()), x, whole)
    dist.destroy_process_group()
    (rendezvous.parent / f"passed{rank}").touch()


def test_two_ranks(tmp_path):
    mp.spawn(run_rank, (tmp_path / "rendezvous",), nprocs=2)
    assert len(list(tmp_path.glob("passed*"))) == 2
