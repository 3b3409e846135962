"""Finds the least to change: for a quantized network to meet its budget, or for a wrong plan to come out right."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from vit_deploy import progress
from vit_deploy.accuracy.check import AccuracyCheck, Comparisons, in_torch
from vit_deploy.artefact.outputs import FEW_CLASSES
from vit_deploy.errors import CheckFailed
from vit_deploy.network.work import layer_work
from vit_deploy.quantize.calibration import Calibration, layer_sensitivities, projection_after, quantized

T = TypeVar("T")

MAX_FLOAT_SHARE = 0.5  # of all the multiply-adds
_RANKING_IMAGES = 12
_MARGIN = 0.9  # of the allowed error: a result at the very limit would often miss on the images that judge it
_SLACK = 0.02  # of the work; no pass is spent on quantizing less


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
    work = {name: every[name] for name in calibration.layers}
    fixed = {*calibration.attention, *map(projection_after, calibration.attention)} if attention_stays else set()

    @cache
    def compared(kept: frozenset[str]) -> Comparisons:
        step = f"Checking accuracy with {len(work.keys() - kept)} of {len(work)} layers in 8 bits"
        return check.compare(in_torch(quantized(calibration, kept)), step)

    def misses(kept: frozenset[str], budget: float) -> list[str]:
        return check.misses(compared(kept), budget, confident=True)

    kept, aim = calibration.in_float(keep_float), 1 - _MARGIN * (1 - min_cosine)
    if not (found := misses(kept, min_cosine)):
        return kept
    can_do_without = (network.arch.classes or 0) >= FEW_CLASSES and not network.arch.zero_shot
    if can_do_without and "logits" in network.outputs.names and all(miss.startswith("embedding ") for miss in found):
        progress.note(
            "Some layers stay in float for the embedding's sake. If you need only the classes, `outputs='logits'` "
            "puts them all in 8 bits."
        )
    sensitivity = layer_sensitivities(calibration, ranking_images[:_RANKING_IMAGES])

    def moving_with(name: str) -> frozenset[str]:
        return calibration.in_float({name}) - kept

    def worth(name: str) -> float:
        return sum(sensitivity[each] for each in moving_with(name)) / sum(work[each] for each in moving_with(name))

    # Each choice keeps more in float than the one before it.
    choices, least = [kept], (1 - MAX_FLOAT_SHARE) * sum(every.values())
    for name in sorted(work.keys() - kept - fixed, key=lambda name: (-worth(name), name)):
        more = choices[-1] | moving_with(name)
        if more != choices[-1] and sum(work[each] for each in calibration.in_8_bits(more)) >= least:
            choices.append(more)
    removed_error = [sum(sensitivity[name] for name in choice - kept) for choice in choices]
    total_error, last = sum(sensitivity[name] for name in work.keys() - kept), len(choices) - 1

    # Each try is a pass over the images, so the sensitivities say where to look.
    too_few = enough = 0
    while misses(tried := choices[enough], aim):
        if enough == last:
            if not (remaining := misses(tried, min_cosine)):
                return tried
            cures = ["a `precision` that is not quantized", "a lower `min_cosine`"]
            if attention_stays:
                cures.append("`attention='auto'`")
            if network.schedule:
                cures.append("less `merge_tokens`")
            raise CheckFailed(
                f"No mostly quantized graph meets the budget: with up to half of the work in float, {remaining[0]} "
                f"(at 95% confidence, on {len(check)} search images).\n"
                f"Use {', '.join(cures)}, or more calibration images."
            )
        allowed_error = (total_error - removed_error[enough]) / max(check.budget_used(compared(tried), aim), 1)
        too_few, enough = enough, min(max(bisect_left(removed_error, total_error - allowed_error), 2 * enough, 1), last)

    def is_worth_a_pass(too_few: int, enough: int) -> bool:
        return sum(work[name] for name in choices[enough] - choices[too_few + 1]) > _SLACK * sum(every.values())

    return choices[first_passing(too_few, enough, lambda index: not misses(choices[index], aim), is_worth_a_pass)]


def first_passing(
    failing: int, passing: int, passes: Callable[[int], bool], goes_on: Callable[[int, int], bool] = lambda *_: True
) -> int:
    """Bisects between an index that fails and one that passes, for as long as `goes_on` says of the two."""
    while abs(passing - failing) > 1 and goes_on(failing, passing):
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(middle) else (middle, passing)
    return passing


def fewest_changes(
    kinds: Sequence[Sequence[T]], passes: Callable[[Sequence[T]], bool], goes_on: Callable[[Sequence[T]], bool]
) -> list[T] | None:
    """Returns as few changes as pass, or None if not even all of them do. It is the last list that passed.

    Whole kinds are added, cheapest first, until they pass. The shortest start of that list which passes ends in a
    change that is needed, so that one is set aside and the rest are searched again. This is repeated while `goes_on`
    says so of the best list yet.
    """
    suspects: list[T] = []
    for kind in filter(None, kinds):
        failing, suspects = len(suspects), [*suspects, *kind]
        if passes(suspects):
            break
    else:
        return None
    if failing and passes(kind):  # the cheaper kinds play no part
        failing, suspects = 0, list(kind)
    needed: list[T] = []
    while True:
        count = first_passing(failing, len(suspects), lambda count: passes([*suspects[:count], *needed]))
        needed.insert(0, suspects[count - 1])
        del suspects[count - 1 :]
        if not suspects or passes(needed):
            return needed
        if not goes_on([*suspects, *needed]):
            return [*suspects, *needed]
        failing = 0
