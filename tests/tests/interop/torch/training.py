"""PyTorch's ways to train, each run on a group of ours and on one of Gloo's."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from harness import case, main
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 30), nn.Tanh(), nn.Linear(30, 5))


def train(model, workers=2, is_data_shared=False):
    """Two epochs, for each of which the loader forks its workers again. Returns the whole weights."""
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(*(torch.randn(48, width, generator=generator) for width in (8, 5)))
    sampler = None if is_data_shared else DistributedSampler(data)
    context = "fork" if workers else None
    loader = DataLoader(data, 4, sampler=sampler, num_workers=workers, multiprocessing_context=context)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return whole(model)


def whole(model):
    return [getattr(it, "full_tensor", it.clone)().detach() + 0 for it in model.parameters()]


def compare(run, **tolerance):
    ours, theirs = run(dist.group.WORLD), run(dist.new_group(backend="gloo"))
    torch.testing.assert_close(ours, theirs, **tolerance)
    assert not torch.allclose(ours[0], new_model()[0].weight), "it has not trained"


def mesh_of(group):
    return DeviceMesh.from_group(group, "cpu")


@case()
def ddp(rank):
    for options in [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}]:
        compare(
            lambda group, options=options: train(
                DistributedDataParallel(new_model(rank), process_group=group, **options)
            )
        )


@case()
def ddp_with_unused_weights_a_static_graph_or_a_hook(rank):
    def run(group, hook=None, **options):
        model = new_model(rank)
        if "find_unused_parameters" in options:
            model[1].unused = nn.Linear(2, 2)
        model = DistributedDataParallel(model, process_group=group, **options)
        if hook is not None:
            model.register_comm_hook(group, hook)
        return train(model, workers=0)

    compare(lambda group: run(group, find_unused_parameters=True))
    compare(lambda group: run(group, static_graph=True))
    compare(lambda group: run(group, default_hooks.fp16_compress_hook), atol=2e-3, rtol=0)


@case()
def ddp_with_uneven_inputs(rank):
    def run(group):
        model = DistributedDataParallel(new_model(), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for step in range(2 + rank):
                model(torch.full((2, 8), float(step))).square().mean().backward()
                optimizer.step()
        return whole(model)

    compare(run)


@case()
def fsdp2(rank):
    def run(group):
        model = new_model()
        for module in [model[0], model]:
            fully_shard(module, mesh=mesh_of(group))
        return train(model)

    compare(run)


@case(ranks=4)
def a_device_mesh_and_dtensors(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    assert dist.get_backend(mesh.get_group("tensor")) == "distworld"
    torch.manual_seed(0)
    left, right = torch.randn(7, 6), torch.randn(6, 5)
    product = distribute_tensor(left, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
        right, mesh, [Replicate(), Shard(0)]
    )
    assert product.placements == (Shard(0), Partial())
    moved = product.redistribute(mesh, [Shard(1), Shard(0)])
    torch.testing.assert_close(moved.full_tensor(), left @ right)

    def run(mesh):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(new_model(), mesh["tensor"], plan)
        return train(fully_shard(model, mesh=mesh["data"]), is_data_shared=True)

    gloo = {"data": "gloo", "tensor": "gloo"}
    other = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"), backend_override=gloo)
    assert dist.get_backend(other.get_group("tensor")) == "gloo"
    torch.testing.assert_close(run(mesh), run(other))


@case()
def a_checkpoint_loads_on_other_ranks(rank):
    folder = os.path.join(tempfile.gettempdir(), "checkpoint")
    model = fully_shard(new_model(), mesh=mesh_of(dist.group.WORLD))
    weights = train(model, workers=0)
    checkpoint.save(model.state_dict(), checkpoint_id=folder + "-now")
    saving = checkpoint.async_save(
        model.state_dict(), checkpoint_id=folder + "-later", process_group=dist.new_group()
    )
    saving.result()
    pair = dist.new_group([0, 1])
    for suffix in ["-now", "-later"] if rank < 2 else []:
        loaded = fully_shard(new_model(7), mesh=mesh_of(pair))
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder + suffix, process_group=pair)
        torch.testing.assert_close(whole(loaded), weights, rtol=0, atol=0)
    dist.barrier()


def compiled(rank, compiler):
    def step(tensor, group):
        gathered = functional.all_gather_tensor(functional.all_reduce(tensor * 2, "sum", group), 0, group)
        dist.all_reduce(gathered, group=group)
        return gathered + 1

    result = torch.compile(step, backend=compiler, fullgraph=True)(torch.ones(2), dist.group.WORLD)
    torch.testing.assert_close(result, torch.full((4,), 9.0))

    def run(group):
        model = DistributedDataParallel(new_model(rank), process_group=group)
        return train(torch.compile(model, backend=compiler), workers=0)

    compare(run)


@case(ranks=2)
def compiled_without_code_generation(rank):
    compiled(rank, "aot_eager")


@case(ranks=2)
def compiled_by_inductor(rank):
    compiled(rank, "inductor")


if __name__ == "__main__":
    main()
