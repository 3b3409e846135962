"""Fits the constants of `tune`'s cost model to published times, and judges it on cards left out of the fit.

    python -m benchmarks.cost_model

It needs no GPU. Each card's estimates come from constants that were fitted to the other cards.
"""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.support.report import table
from vit_deploy.artefact.layer_names import ATTENTION, LINEARS
from vit_deploy.artefact.spec import Architecture, Outputs
from vit_deploy.measure.estimate import FITTED, Constants, Work, card_for
from vit_deploy.network.work import layer_work

B16 = Architecture(image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000)
MODELS = {"B/16": B16, "L/16": replace(B16, width=1024, depth=24, heads=16, mlp_width=4096)}
# Milliseconds, as others measured them with their own graphs. H100: NVIDIA/Model-Optimizer, issue 194. RTX 6000 Ada:
# its pull request 1289. A100 and T4: NVIDIA/FasterTransformer, docs/vit_guide.md. B200: the notes of NVIDIA's
# TensorRT-Model-Connect.
PUBLISHED = {
    ("B/16", "H100", 1): {"fp16": 0.621, "int8": 0.626, "fp8": 0.651},
    ("B/16", "B200", 1): {"fp16": 0.419, "fp8": round(0.419 / 1.06, 3)},
    ("B/16", "B200", 32): {"fp16": 2.13, "fp8": round(2.13 / 1.20, 3)},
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
CASES = [(*setting, precision) for setting, times in PUBLISHED.items() for precision in times]
GRID = np.arange(3, 13, 0.5), np.arange(0.2, 0.5, 0.02), np.arange(1.2, 2.01, 0.1)  # twice the rate is the limit


@cache
def work(model, precision):
    """Those graphs compute every token in every block."""
    layers = layer_work(MODELS[model], Outputs(names=("tokens",), judged=("tokens",), pool="cls"))
    return Work.of(layers, {name for name in layers if precision != "fp16" and name.endswith((*LINEARS, ATTENTION))})


def estimated(case, constants):
    model, card, batch, precision = case
    return card_for([], card).milliseconds(work(model, precision), batch, constants)


def published(case):
    return PUBLISHED[case[:3]][case[3]]


def fit(cases):
    """Returns the constants with the least squared error in the logarithm of the time."""
    grid = Constants(*(axis.ravel() for axis in np.meshgrid(*GRID)))
    best = sum(np.log(estimated(case, grid) / published(case)) ** 2 for case in cases).argmin()
    return Constants(*(round(float(values[best]), 2) for values in vars(grid).values()))


def estimates_for_unseen_cards():
    estimates = {}
    for card, cases in itertools.groupby(CASES, key=lambda case: case[1]):
        constants = fit([case for case in CASES if case[1] != card])
        estimates |= {case: estimated(case, constants) for case in cases}
    return estimates


def gain(time_of, case):
    return time_of((*case[:3], "fp16")) / time_of(case)


def error_factors(estimates):
    """Returns by what factor each time is off, and each gain from 8 bits."""
    times = [estimates[case] / published(case) for case in CASES]
    gains = [gain(estimates.get, case) / gain(published, case) for case in CASES if case[3] != "fp16"]
    return [np.exp(np.abs(np.log(ratios))) for ratios in (times, gains)]


def main():
    estimates = estimates_for_unseen_cards()
    header = "Model", "Card", "Batch", "Precision", "Published, ms", "Estimated, ms", "Published gain", "Estimated gain"
    rows = [
        (*case, published(case), f"{ms:.3g}", f"{gain(published, case):.2f}x", f"{gain(estimates.get, case):.2f}x")
        for case, ms in estimates.items()
    ]
    print(table(header, rows))
    for what, factors in zip(("Times", "Gains from 8 bits"), error_factors(estimates), strict=True):
        print(f"{what} are off by a factor of {np.median(factors):.2f} in the median and {factors.max():.2f} at worst.")
    print(f"The best fit to all the cards is {fit(CASES)}; in use is {FITTED}.")


if __name__ == "__main__":
    main()
