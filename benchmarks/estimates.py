"""Checks `tune`'s cost model against published times, and fits its three constants. It needs TensorRT-RTX and no GPU.

python -m benchmarks.estimates
"""

import itertools
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.gpu import B16, crops_of_the_built_in_photos, job_for, random_checkpoint
from benchmarks.study import table
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.targets import RTX
from vit_deploy.engine.builder import kernel_work
from vit_deploy.measure.estimate import FITTED, Constants, card_for
from vit_deploy.pipeline import steps

MODELS = {"B/16": B16, "L/16": replace(B16, width=1024, depth=24, heads=16, mlp_width=4096)}
# Milliseconds, as others measured them with their own graphs. H100: NVIDIA/Model-Optimizer, issue 194. RTX 6000 Ada:
# its pull request 1289. A100 and T4: NVIDIA/FasterTransformer, docs/vit_guide.md.
PUBLISHED = {
    ("B/16", "H100", 1): {"fp16": 0.621, "int8": 0.626, "fp8": 0.651},
    ("B/16", "RTX 6000 Ada", 1): {"fp16": 0.722, "fp8": 0.589},
    ("B/16", "RTX 6000 Ada", 64): {"fp16": 23.40, "fp8": 15.89},
    ("B/16", "A100", 1): {"fp16": 1.53, "int8": 1.52},
    ("B/16", "A100", 8): {"fp16": 3.03, "int8": 2.38},
    ("B/16", "A100", 32): {"fp16": 10.04, "int8": 6.43},
    ("L/16", "A100", 1): {"fp16": 2.97, "int8": 2.91},
    ("L/16", "A100", 8): {"fp16": 8.09, "int8": 5.44},
    ("L/16", "A100", 32): {"fp16": 29.66, "int8": 17.28},
    ("B/16", "T4", 1): {"fp16": 3.43, "int8": 2.16},
    ("B/16", "T4", 32): {"fp16": 57.22, "int8": 35.43},
}
DEPTH = 3  # is compiled; the second block's kernels stand for the rest


@cache
def graph(model, precision, folder):
    folder = folder / f"{model[0]}-{precision}"
    folder.mkdir()
    checkpoint = random_checkpoint(replace(MODELS[model], depth=DEPTH))
    job = job_for(checkpoint, crops_of_the_built_in_photos(folder / "crops", 16), folder, 1)
    job = replace(job, target=RTX, precision=PRECISIONS[precision])
    network, quantization = steps.quantize(steps.rewrite(job), job)
    return steps.save(steps.lower(steps.simplify(steps.trace(network, job), job), job), quantization, job).path


@cache
def kernels(model, precision, batch, folder):
    works = kernel_work(graph(model, precision, folder), RTX, PRECISIONS[precision], "8.9", batch)
    first, second, *_ = (index for index, work in enumerate(works) if work.is_attention)
    return works + works[first:second] * (MODELS[model].depth - DEPTH)


def main():
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            (model, card, batch, precision, ms, kernels(model, precision, batch, Path(folder)))
            for (model, card, batch), times in PUBLISHED.items()
            for precision, ms in times.items()
        ]

    def ratios(constants):
        return np.array([card_for([], card).milliseconds(works, constants) / ms for _, card, _, _, ms, works in cases])

    found = ratios(FITTED)
    rows = [(*map(str, case[:5]), f"{case[4] * ratio:.3g}") for case, ratio in zip(cases, found, strict=True)]
    print(table(("Model", "Card", "Batch", "Precision", "Published, ms", "Estimated, ms"), rows))
    plain = {case[:3]: ratio for case, ratio in zip(cases, found, strict=True) if case[3] == "fp16"}
    gains = [plain[case[:3]] / ratio for case, ratio in zip(cases, found, strict=True) if case[3] != "fp16"]
    for what, values in (("Times", found), ("Gains from 8 bits", gains)):
        factors = np.exp(np.abs(np.log(values)))
        print(f"{what} are off by a factor of {np.median(factors):.2f} in the median and {factors.max():.2f} at worst.")
    grid = itertools.product(np.arange(2, 9, 0.5), np.arange(0.25, 0.8, 0.05), np.arange(0.5, 1.01, 0.1))
    best = min(
        (Constants(*np.round(row, 2).tolist()) for row in grid), key=lambda c: np.square(np.log(ratios(c))).sum()
    )
    print(f"The best fit is {best}; in use is {FITTED}.")


if __name__ == "__main__":
    main()
