"""Runs under torchrun: compares the gradients of `build_loss` under DDP with the mean of each rank's own."""

import copy

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import fastadv
from tests.helpers import build_tiny_cnn, make_random_dataset


def gather_tensor(tensor):
    tensors = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(tensors, tensor)
    return torch.stack(tensors)


def pop_gradients(model):
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    return gradients


def check_gradients(batch, *, trace):
    model = DistributedDataParallel(build_tiny_cnn())
    options = {"eps": 0.1, "steps": 2, "seed": 0}
    compute_loss = fastadv.build_loss(model, "trades", trace=trace, **options)
    local_model = copy.deepcopy(model.module)
    compute_local_loss = fastadv.build_loss(local_model, "trades", trace=False, **options)
    for _ in range(2):
        with model.no_sync():
            compute_loss(*batch).backward()
        compute_loss(*batch).backward()
        compute_local_loss(*batch).backward()
        compute_local_loss(*batch).backward()
        local_gradients = gather_tensor(pop_gradients(local_model))
        expected = local_gradients.mean(0)
        assert (local_gradients[0] - expected).norm() > 0.1 * expected.norm()
        assert (pop_gradients(model) - expected).norm() < 0.01 * expected.norm()
        # DDP broadcasts the first rank's running statistics, which the attack reads.
        for buffer in local_model.buffers():
            distributed.broadcast(buffer, 0)
    noise = gather_tensor(fastadv.build_attack(model, "pgd", trace=False, step_size=1e-6, **options)(*batch) - batch[0])
    assert (noise[0] - noise[1]).abs().mean() > 0.03


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    local_batch = [tensor.chunk(2)[distributed.get_rank()] for tensor in make_random_dataset(16).to_batch()]
    check_gradients(local_batch, trace=True)
    check_gradients(local_batch, trace=False)
    print("gradients match")
    distributed.destroy_process_group()
