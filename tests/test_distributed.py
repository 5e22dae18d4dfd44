"""DistributedDataParallel, FSDP2 and DTensor, in two processes over gloo."""

import copy
import os

import torch
import torch.distributed as dist
from support.recomputing import twins
from support.table import assert_identical
from test_pytorch_features import build, close
from test_recomputation import batch, kept, network
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fused_act
from fused_act import functional as ours
from fused_act._recomputation import packing, scope

RANKS = 2


def check_data_parallel(mesh, x):
    plain = build("plain")
    plain(x).square().sum().div(RANKS).backward()
    expected = [parameter.grad for parameter in plain.parameters()]
    for kind in ("functions", "modules", "converted"):
        replicated = nn.parallel.DistributedDataParallel(build(kind))
        sharded = build(kind)
        fully_shard(sharded.fc, mesh=mesh)
        fully_shard(sharded, mesh=mesh)
        for model in (replicated, sharded):
            model(x.chunk(RANKS)[dist.get_rank()]).square().sum().backward()
            grads = [parameter.grad for parameter in model.parameters()]
            close([g.full_tensor() if isinstance(g, DTensor) else g for g in grads], expected)


def check_recomputation(mesh):
    """FSDP2 frees each layer's parameters after its forward, norms' too."""
    packing.FEWEST_ELEMENTS = scope.FEWEST_SPARED_BYTES = 0

    def replicated(model):
        return nn.parallel.DistributedDataParallel(model)

    def sharded(model):
        for module in (model[0].norm, model[0].first, *model, model):
            fully_shard(module, mesh=mesh)
        return model

    def step(model):
        torch.manual_seed(dist.get_rank())
        model(batch()).square().sum().backward()
        grads = [parameter.grad for parameter in model.parameters()]
        return [g.full_tensor() if isinstance(g, DTensor) else g for g in grads]

    for wrap in (replicated, sharded):
        torch.manual_seed(0)
        pair = [wrap(model) for model in twins(network())]
        for _ in range(2):
            assert_identical(*map(step, pair))
        assert kept(pair[0], batch()) < 0.8 * kept(pair[1], batch())


def check_dtensor(mesh, x):
    bias = torch.randn(8)
    sharded = distribute_tensor(x, mesh, [Shard(1)]).requires_grad_()
    y = ours.silu(sharded, bias=distribute_tensor(bias, mesh, [Shard(0)]), gain=2.0)
    y.sum().backward()
    expected = ours.silu(x.requires_grad_(), bias=bias, gain=2.0)
    close(
        (y.full_tensor(), sharded.grad.full_tensor()),
        (expected, *torch.autograd.grad(expected.sum(), x)),
    )
    # A partial sum has to be reduced before the activation.
    partial = DTensor.from_local(x.detach() * (dist.get_rank() * 3 - 1), mesh, [Partial()])
    close(fused_act.nn.ReLU()(partial).full_tensor(), x.relu())

    mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    parallel = fused_act.convert(copy.deepcopy(mlp))
    parallelize_module(parallel, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    close(parallel(x) + 0, mlp(x))


def worker(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(1)
    x = torch.randn(6, 8)
    check_data_parallel(mesh, x)
    check_dtensor(mesh, x)
    check_recomputation(mesh)
    dist.barrier()
    dist.destroy_process_group()
    rendezvous.with_name(f"passed{rank}").touch()


def test_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "rendezvous",), RANKS)
    assert len(list(tmp_path.glob("passed*"))) == RANKS
