"""Do the gains of FP8 and of merging multiply? ViT-B/16's shape under torch.compile and CUDA graphs.

These are PyTorch's kernels, not TensorRT's. It needs a GPU with FP8, and no download.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import torch

from benchmarks import gpu
from benchmarks.support import gpu_pytorch
from benchmarks.support.report import table
from vit_deploy.artefact.metrics import cosines
from vit_deploy.images import read_batch
from vit_deploy.measure.timing import time_in_turns
from vit_deploy.system.cpus import available_cpus

BATCHES = (1, 8, 64)
SCHEDULE = gpu.SCHEDULES["merged in two blocks"]
STOCK = "Stock, FP16"
# The merging schedule, which the stock network has not, and whether the blocks multiply in FP8.
VARIANTS = {
    STOCK: (None, False),
    "Stock, FP8": (None, True),
    "Ours, FP16": ((), False),
    "Ours, FP8": ((), True),
    "Ours, FP16, merged": (SCHEDULE, False),
    "Ours, FP8, merged": (SCHEDULE, True),
}


@cache
def job_and_pixels():
    checkpoint = gpu.random_checkpoint(gpu.B16)
    with tempfile.TemporaryDirectory() as folder:
        crops = gpu.crops_of_the_built_in_photos(Path(folder) / "crops", max(BATCHES))
        pixels = read_batch(sorted(crops.iterdir()), checkpoint.preprocessing)
        return gpu.job_for(checkpoint, crops, Path(folder), max(BATCHES)), torch.from_numpy(pixels).cuda()


@cache
def network_of(variant):
    (job, pixels), (schedule, in_fp8) = job_and_pixels(), VARIANTS[variant]
    network = gpu_pytorch.Stock(job) if schedule is None else gpu_pytorch.ours(job, schedule)
    gpu_pytorch.to_fp16(network, pixels.device)
    return gpu_pytorch.with_fp8_products(network, pixels) if in_fp8 else network


@torch.inference_mode()
def compiled(variant, batch):
    """Returns the compiled network, and its first output."""
    torch.compiler.config.recompile_limit = len(VARIANTS) * len(BATCHES)
    network = torch.compile(network_of(variant), dynamic=False, fullgraph=True)
    return network, network(job_and_pixels()[1][:batch])[0].float().cpu().numpy()


def fill_the_compilers_cache(variant, batch):
    torch.set_num_threads(1)
    compiled(variant, batch)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    tasks = list(product(VARIANTS, BATCHES))
    with ProcessPoolExecutor(min(available_cpus(), len(tasks)), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_the_compilers_cache, *zip(*tasks, strict=True)))
    rows = {variant: [variant] for variant in VARIANTS}
    for batch in BATCHES:
        made = {variant: compiled(variant, batch) for variant in VARIANTS}
        pixels = job_and_pixels()[1][:batch]
        timers = {variant: gpu_pytorch.timer(network, pixels) for variant, (network, _) in made.items()}
        timings = time_in_turns(timers, f"Timing batch {batch}", seconds=0)
        for variant, row in rows.items():
            noisy = ", noisy" if timings.is_noisy(variant, STOCK) else ""
            row.append(f"{timings.latency(variant).value:.3f} ms, {timings.speedup(variant, STOCK).value:.2f}x{noisy}")
    for variant, row in rows.items():
        row.append(f"{cosines(made[variant][1], made[STOCK][1]).mean():.4f}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(table(["", *(f"Batch {batch}" for batch in BATCHES), "Cosine to the stock network"], rows.values()))


if __name__ == "__main__":
    main()
