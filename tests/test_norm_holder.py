"""Tools that look for batch norms find the one in `BatchNormAct`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from opacus.validators import ModuleValidator
from support.table import each
from torch import nn
from torch.testing import assert_close

import fused_act


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(4, 4, 1), fused_act.nn.BatchNormAct(4, activation="silu"))


@pytest.fixture
def x():
    return torch.randn(16, 4, 3, 3) + 5


def test_its_names_are_a_batch_norms(model):
    twin = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    for names in (nn.Module.named_parameters, nn.Module.named_buffers, nn.Module.state_dict):
        assert list(dict(names(model))) == list(dict(names(twin)))
    for assign in (False, True):
        nn.init.normal_(twin[1].running_mean)
        model.load_state_dict(twin.state_dict(), assign=assign)
        assert_close(model[1].norm.state_dict(), twin[1].state_dict())
    keys = model.load_state_dict({"1.extra": torch.ones(1)}, strict=False)
    assert keys == twin.load_state_dict({"1.extra": torch.ones(1)}, strict=False)


def test_update_bn(model, x):
    torch.optim.swa_utils.update_bn([x], model)
    assert_close(model[1].running_mean, model[0](x).mean((0, 2, 3)))
    assert model[1].momentum == 0.1


def test_a_freezing_loop(model, x):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    model(x).sum().backward()
    assert (model[1].running_mean.any(), model[1].weight.grad) == (False, None)


@each("shape", [(6, 4), (6, 4, 5), (6, 4, 2, 3), (6, 4, 2, 3, 2)])
def test_a_hook_on_the_norm_runs(shape):
    fused, seen, (x, residual) = fused_act.nn.BatchNormAct(4), [], torch.randn(2, *shape)
    hooked = copy.deepcopy(fused)
    hooked.norm.register_forward_hook(lambda *_: seen.append(True))
    assert_close(
        (hooked(x, residual), hooked.state_dict()), (fused(x, residual), fused.state_dict())
    )
    assert seen == [True]


def test_sync_batch_norm_keeps_the_activation_and_the_keys(model, x):
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).double()
    assert type(synced[1].norm) is nn.SyncBatchNorm
    assert_close(synced(x.double()), model.double()(x.double()))
    assert_close(synced.state_dict(), model.state_dict())


def test_opacus_replaces_the_norm(model, x):
    assert ModuleValidator.validate(model)
    fixed = ModuleValidator.fix(model)
    assert not ModuleValidator.validate(fixed)
    assert_close(fixed(x), F.silu(F.group_norm(fixed[0](x), 4)))
    assert list(fixed.state_dict()) == list(dict(fixed.named_parameters()))
