"""Steady-state training throughput of the PyTorch peers; prints one JSON line.

    pip install torch lightning tensorboard
    python throughput.py cnn lightning        # Lightning's defaults: DataLoader, TensorBoard, progress bar
    python throughput.py cnn lightning --replicas 2   # DDP: `batch` samples per replica, one thread each
    python throughput.py cnn bare             # a tuned bare loop: sliced tensors, fused Adam, channels-last
    python throughput.py cnn bare --variant "compiled bf16"   # compile time is not counted

Data is decoded to f32 before timing starts, so no peer pays for image transforms.
"""

import argparse
import json
import resource
import tempfile
import time
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from measure import VARIANTS, wait_for_turn
from variants import Variant
from workloads import WORKLOADS, Workload, fashion_mnist

WARMUP_STEPS = 20


class Stopwatch:
    """Counts the steps that finish within `seconds` after the warm-up."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.steps, self.start, self.elapsed = seconds, -WARMUP_STEPS, 0.0, 0.0

    def tick(self) -> bool:
        """Record one step; true once time is up."""
        self.steps += 1
        if self.steps == 0:
            wait_for_turn()
        if self.steps <= 0:
            self.start = time.perf_counter()
        self.elapsed = time.perf_counter() - self.start
        return self.elapsed >= self.seconds


def bare_loop(work: Workload, watch: Stopwatch, variant: Variant) -> None:
    images, labels = fashion_mnist()
    model = work.model().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), work.lr, fused=True)
    forward = variant.forward(model)
    while True:
        for rows in torch.randperm(len(labels)).split(work.batch)[:-1]:
            optimizer.zero_grad()
            F.cross_entropy(forward(images[rows]).float(), labels[rows]).backward()
            optimizer.step()
            if watch.tick():
                return


def lightning_loop(work: Workload, watch: Stopwatch, replicas: int) -> bool:
    """Returns whether this process is the one that reports."""
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("train_loss", loss, prog_bar=True)
            return loss

        def on_train_batch_end(self, *_: object) -> None:
            if self.trainer.strategy.broadcast(watch.tick()) if replicas > 1 else watch.tick():
                self.trainer.should_stop = True

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), work.lr)

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*fashion_mnist()), work.batch, shuffle=True)
    with tempfile.TemporaryDirectory() as logs:
        trainer = lightning.Trainer(
            accelerator="cpu", devices=replicas, max_epochs=-1, default_root_dir=logs, enable_checkpointing=False
        )
        trainer.fit(Task(), loader)
    return trainer.is_global_zero


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("peer", choices=["lightning", "bare"])
    parser.add_argument("--variant", choices=VARIANTS, help="of the bare loop; default: eager f32")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--threads", type=int, help="per process; default: PyTorch's own choice")
    parser.add_argument("--sizes", type=json.loads, default={}, help='model sizes, such as {"hidden": 300}')
    parser.add_argument("--batch", type=int, help="default: the workload's")
    parser.add_argument("--replicas", type=int, default=1, help="lightning only")
    args = parser.parse_args()
    if args.replicas > 1 and args.peer != "lightning":
        parser.error("--replicas needs the lightning peer")
    if args.variant and args.peer != "bare":
        parser.error("--variant needs the bare peer")
    if args.threads or args.replicas > 1:
        torch.set_num_threads(args.threads or 1)

    torch.set_flush_denormal(True)
    base, watch = WORKLOADS[args.workload], Stopwatch(args.seconds)
    work = Workload(partial(base.model, **args.sizes), args.batch or base.batch, base.lr)
    if args.peer != "lightning":
        bare_loop(work, watch, Variant(args.variant or VARIANTS[0]))
    elif not lightning_loop(work, watch, args.replicas):
        return
    figures = {
        "samples_per_s": watch.steps * work.batch * args.replicas / watch.elapsed,
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print("\n" + json.dumps(vars(args) | {"batch": work.batch, "threads": torch.get_num_threads()} | figures))


if __name__ == "__main__":
    main()
