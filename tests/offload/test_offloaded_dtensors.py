"""A DTensor whose rows are off the device that it names. The meta device stands in for a GPU."""

import copy
import io
import types

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import zerograph
from tests.ranks import on_ranks
from zerograph import _torch
from zerograph.init import preflight
from zerograph.runtime.handles import Handles
from zerograph.runtime.masters import Masters
from zerograph.sharding.layout import OffloadPlacement

ROWS = torch.arange(6.0).view(2, 3)


def offloaded(world):
    mesh = DeviceMesh.from_group(world.group, "cpu")
    parameter = nn.Parameter(DTensor.from_local(ROWS.to("meta"), mesh, [Shard(0)]))
    _torch.replace_local(parameter, ROWS.clone())
    return parameter


@on_ranks(2)
def test_views_read_and_write_the_rows(world):
    views = [
        lambda p: p.detach(),
        lambda p: p.data,
        lambda p: p.view(-1),
        lambda p: p.flatten(),
        lambda p: p.T,
        lambda p: p[:, 1],
        lambda p: p.detach().unbind(1)[0],
        lambda p: torch.transpose(p, 0, 1),
        lambda p: nn.ParameterList([p]).state_dict()["0"],
        nn.Parameter,
    ]
    for view in views:
        parameter, rows = offloaded(world), ROWS.clone()
        with torch.no_grad():
            view(parameter).add_(1)
            view(rows).add_(1)
        assert torch.equal(parameter.to_local(), rows)
        assert parameter.is_meta and isinstance(parameter, nn.Parameter)


@on_ranks(2)
def test_edits_in_place_count_and_keep_the_tensor(world):
    parameter = offloaded(world)
    with torch.no_grad():
        assert parameter.mul_(2) is parameter
        parameter[:, 0] = parameter[:, 1] * -1
    assert parameter.to_local().tolist() == [[-2, 2, 4], [-8, 8, 10]]
    assert _torch.version(parameter) == _torch.version(offloaded(world)) + 2


@on_ranks(1)
def test_copies_and_files_are_plain_dtensors_on_the_host(world):
    parameter, file = offloaded(world), io.BytesIO()
    torch.save(parameter.detach(), file)
    file.seek(0)
    for other in (torch.load(file), copy.deepcopy(parameter), parameter.cpu()):
        assert type(other) is DTensor and other.is_cpu and torch.equal(other.to_local(), ROWS)
    assert isinstance(copy.deepcopy(parameter), nn.Parameter)


@on_ranks(1)
def test_it_passes_for_a_dtensor_and_is_one_again_on_its_device(world):
    parameter = offloaded(world)
    assert _torch.is_dtensor(parameter)
    preflight.check_model(torch.nn.ParameterList([parameter]), zerograph.Config())
    assert parameter.detach().to("meta").to_local().is_meta
    _torch.replace_local(parameter, ROWS.to("meta"))
    assert type(parameter) is DTensor


@on_ranks(2)
def test_what_autograd_accumulates_ends_up_on_its_tier(world):
    parameter = offloaded(world)
    parameter.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
    spec = types.SimpleNamespace(
        placement=OffloadPlacement(master="cpu", gradient="cpu", state="cpu")
    )
    reducer = types.SimpleNamespace(for_autograd={}, autograd_grad_params=set())
    communicator = types.SimpleNamespace(group_state=types.SimpleNamespace(coordinator=None))
    masters = Masters(types.SimpleNamespace(specs=[spec]), [parameter], communicator, None)
    handles = Handles(0, masters, reducer, world.own, world.own)
    for count in (1, 2):
        reducer.for_autograd[0] = _torch.dtensor_like(parameter, ROWS.clone())
        handles.of(0).sum().backward()
        assert parameter.grad.is_meta and torch.equal(parameter.grad.to_local(), 2 * count * ROWS)
    parameter.grad = None
    parameter.t().square().sum().backward()
    assert parameter.grad.is_meta and torch.equal(parameter.grad.to_local(), 4 * ROWS)
