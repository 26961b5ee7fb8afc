"""The `vit` under PyTorch's FSDP2 or DDP, as one of torchrun's processes. The first prints a line of JSON."""

import argparse
import json
import time

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from variants import Variant
from workloads import Vit, fashion_mnist

WARMUP_STEPS = 2


def wrapped(model: Vit, wrapper: str) -> torch.nn.Module:
    if wrapper == "DDP":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wrapper", choices=["FSDP2", "DDP"])
    parser.add_argument("precision", choices=["f32", "bf16"])
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--sizes", type=json.loads, required=True)
    parser.add_argument("--batch", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    images, labels = fashion_mnist("t10k")
    model = wrapped(Vit(**args.sizes), args.wrapper)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = Variant(f"eager {args.precision}").forward(model)

    def step() -> None:
        rows = torch.randint(len(labels), (args.batch,))
        optimizer.zero_grad()
        F.cross_entropy(forward(images[rows]).float(), labels[rows]).backward()
        optimizer.step()

    for _ in range(WARMUP_STEPS):
        step()
    began, steps, elapsed = time.perf_counter(), 0, torch.zeros(1)
    while elapsed < args.seconds:
        step()
        steps += 1
        # All go by the first one's clock, so that they stop at the same step.
        distributed.broadcast(elapsed.fill_(time.perf_counter() - began), 0)
    if distributed.get_rank() == 0:
        print(json.dumps({"samples_per_s": steps * args.batch * distributed.get_world_size() / elapsed.item()}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
