"""Finds the least work to keep in float for a quantized network to meet its budget."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

from vit_deploy.accuracy.check import AccuracyCheck, Comparisons, in_torch
from vit_deploy.errors import CheckFailed
from vit_deploy.network.work import layer_work
from vit_deploy.quantize.calibration import Calibration, layer_sensitivities, projection_after, quantized

MAX_FLOAT_SHARE = 0.5
_RANKING_IMAGES = 12
_MARGIN = 0.9  # of the allowed error: a result at the very limit would often miss on the images that judge it
_SLACK = 0.01  # of the work; no pass is spent on quantizing less


def least_to_keep_float(
    calibration: Calibration,
    ranking_images: Sequence[Path],
    check: AccuracyCheck,
    min_cosine: float,
    keep_float: Collection[str] = (),
    *,
    attention_stays: bool = False,
) -> frozenset[str]:
    """Returns `keep_float`, and about as few more layers as hold the budget on the check's images."""
    network = calibration.network
    every = layer_work(network.arch, network.outputs, network.schedule)
    work = {name: every[name] for name in (*calibration.rounded, *calibration.attention)}
    linears = {name: every[name] for name in calibration.rounded}
    fixed = {*calibration.attention, *map(projection_after, calibration.attention)} if attention_stays else set()

    @cache
    def compared(kept: frozenset[str]) -> Comparisons:
        step = f"Checking accuracy with {len(work) - len(kept)} of {len(work)} layers in 8 bits"
        return check.compare(in_torch(quantized(calibration, kept)), step)

    def misses(kept: frozenset[str], budget: float) -> list[str]:
        return check.misses(compared(kept), budget, confident=True)

    kept, aim = frozenset(keep_float), 1 - _MARGIN * (1 - min_cosine)
    if not misses(kept, min_cosine):
        return kept
    sensitivity = layer_sensitivities(calibration, ranking_images[:_RANKING_IMAGES])
    ranked = sorted(work.keys() - kept - fixed, key=lambda name: (-sensitivity[name] / work[name], name))
    room = MAX_FLOAT_SHARE * sum(linears.values()) - sum(linears.get(name, 0) for name in kept)
    totals = accumulate(linears.get(name, 0) for name in ranked)
    ranked = [name for name, total in zip(ranked, totals, strict=True) if total <= room or name not in linears]
    removed_error = list(accumulate((sensitivity[name] for name in ranked), initial=0.0))
    total_error = sum(sensitivity[name] for name in work.keys() - kept)

    # Each try is a pass over the images, so the sensitivities say where to look.
    too_few = enough = 0
    while misses(tried := kept.union(ranked[:enough]), aim):
        if enough == len(ranked):
            if not (remaining := misses(tried, min_cosine)):
                return tried
            raise CheckFailed(
                f"No mostly quantized graph meets the budget: with up to half of the work in float, {remaining[0]} "
                f"(at 95% confidence, on {len(check)} search images).\n"
                "Use a `precision` that is not quantized, a lower `min_cosine`, "
                + "`attention='auto'`, " * attention_stays
                + f"{'less `merge_tokens`, ' if network.schedule else ''}or more calibration images."
            )
        allowed_error = (total_error - removed_error[enough]) / max(check.budget_used(compared(tried), aim), 1)
        too_few, enough = (
            enough,
            min(max(bisect_left(removed_error, total_error - allowed_error), 2 * enough, 1), len(ranked)),
        )
    while sum(work[name] for name in ranked[too_few + 1 : enough]) > _SLACK * sum(work.values()):
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if misses(kept.union(ranked[:middle]), aim) else (too_few, middle)
    return kept.union(ranked[:enough])
