"""Loading speed beside PyTorch's DataLoader with torchvision's transforms. Ratios are to its faster setting.

Both sides shuffle, and deliver normalised f32 batches. The JPEGs, which are made here, also get ImageNet's random
resized crop and flip. The last of three epochs counts.
"""

import argparse
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F
from torchvision import datasets, transforms

from measure import Reading, one_after_another, report
from process import build, run
from workloads import DATA_DIR, fashion_mnist

BATCH, EPOCHS, JPEGS = 64, 3, 640
CORES = len(os.sched_getaffinity(0))


class FashionMnist(datasets.FashionMNIST):
    """torchvision's dataset, without its demands on the folder."""

    def __init__(self) -> None:
        images, self.targets = fashion_mnist()
        self.data = (images * 255).round().byte().squeeze(1)
        self.transform, self.target_transform = transforms.ToTensor(), None


def make_jpegs(folder: Path) -> None:
    """Pictures of ImageNet's usual size, with detail at several scales."""
    torch.manual_seed(0)
    for number in range(JPEGS):
        layers = [F.interpolate(torch.randn(1, 3, n, n), (375, 500), mode="bilinear") / n**0.4 for n in (4, 32, 256)]
        pixels = (128 + 100 * torch.cat(layers).sum(0)).clamp(0, 255).byte().permute(1, 2, 0)
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).save(path, quality=90)


def pytorch(dataset: torch.utils.data.Dataset, workers: int) -> Reading:
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, shuffle=True, drop_last=True, num_workers=workers, persistent_workers=workers > 0
    )
    for _ in range(EPOCHS):
        start = time.perf_counter()
        rate = BATCH * sum(1 for _ in loader) / (time.perf_counter() - start)
    return Reading(rate, float("nan"))


def ours(programs: Path, dataset: str, folder: Path) -> Reading:
    flags = f"--precision 32.32 --micro-batch-size {BATCH} --num-epochs {EPOCHS} --pipeline-num-parallel {CORES}"
    finished = run([programs / "dataset-benchmark", "--dataset", dataset, "--dataset-path", folder, *flags.split()])
    return Reading(float(finished.output.split()[-2]), finished.peak_mib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, programs = parser.parse_args().rounds, build()
    with tempfile.TemporaryDirectory() as scratch:
        jpegs, more = Path(scratch) / "jpegs", Path(scratch) / "more"
        make_jpegs(jpegs)
        for copy in range(10):
            shutil.copytree(jpegs, more / str(copy))
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        cases = [
            ("Fashion-MNIST", "fashion-mnist", DATA_DIR, FashionMnist()),
            (f"{JPEGS} JPEGs", "imagenet", jpegs, datasets.ImageFolder(jpegs, transforms.Compose(steps))),
        ]
        for title, name, folder, dataset in cases:
            peers = {f"PyTorch, {workers} workers": partial(pytorch, dataset, workers) for workers in (0, CORES)}
            contenders = {"candle-lightning": partial(ours, programs, name, folder), **peers}
            if folder == jpegs:
                contenders["candle-lightning, ten times the files"] = partial(ours, programs, name, more)
            report(title, [one_after_another(contenders) for _ in range(rounds)], list(peers))


if __name__ == "__main__":
    main()
