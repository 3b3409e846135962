"""Finds the least work to keep in float for a quantized network to meet its budget."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.errors import CheckFailed
from vit_deploy.network.work import layer_work
from vit_deploy.quantize.calibration import Calibration, measure_harm, projection_after, quantized

MAX_FLOAT_SHARE = 0.5
_RANKING_IMAGES = 24


def least_to_keep_float(
    calibration: Calibration,
    fitting: Sequence[Path],
    check: AccuracyCheck,
    min_cosine: float,
    keep_float: Collection[str] = (),
    *,
    search: bool = True,
    attention_stays: bool = False,
) -> frozenset[str]:
    """`keep_float`, and with `search` as few more layers as hold the budget on the check's images."""
    network = calibration.network
    every = layer_work(network.arch, network.outputs, network.schedule)
    work = {name: every[name] for name in (*calibration.rounded, *calibration.attention)}
    linears = {name: every[name] for name in calibration.rounded}
    fixed = {*calibration.attention, *map(projection_after, calibration.attention)} if attention_stays else set()

    @cache
    def misses(kept: frozenset[str]) -> list[str]:
        run, step = in_torch(quantized(calibration, kept)), f"Judging with {len(kept)} of {len(work)} layers in float"
        return check.misses(check.compare(run, step), min_cosine, confident=True)

    kept = frozenset(keep_float)
    if misses(kept) and not search:
        raise CheckFailed(f"At 95% confidence on {len(check)} held-out images, {misses(kept)[0]}.")
    if misses(kept):
        harm = measure_harm(calibration, fitting[:_RANKING_IMAGES])
        ranked = sorted(work.keys() - kept - fixed, key=lambda name: (-harm[name] / work[name], name))
        room = MAX_FLOAT_SHARE * sum(linears.values()) - sum(linears.get(name, 0) for name in kept)
        totals = accumulate(linears.get(name, 0) for name in ranked)
        ranked = [name for name, total in zip(ranked, totals, strict=True) if total <= room or name not in linears]
        if remaining := misses(kept.union(ranked)):
            raise CheckFailed(
                f"No mostly quantized graph meets the budget: with up to half of the work in float, {remaining[0]} "
                f"(at 95% confidence, on {len(check)} held-out images).\n"
                "Use a `precision` that is not quantized, a lower `min_cosine`, "
                + "`attention='auto'`, " * attention_stays
                + f"{'less `merge_tokens`, ' if network.schedule else ''}or more calibration images."
            )
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (middle, enough) if misses(kept.union(ranked[:middle])) else (too_few, middle)
        kept = kept.union(ranked[:enough])
    return kept
