"""Chooses how each layer's input is centred, smoothed, clipped and widened, by the error that each choice would add."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vit_deploy.quantize.formats import HIGHEST_CODE, LOWEST_CODE, Format
from vit_deploy.quantize.linear import InputGrid
from vit_deploy.quantize.statistics import Statistics

_SMOOTHING_STRENGTHS = (0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_SMOOTHING_LIMIT = 64.0  # keeps the folded weights well inside FP16
_COPY_COUNTS = (0, 32, 64, 128)  # multiples of 32 keep tensor cores aligned
_MAX_LAPS = 24  # copies of one neuron
_COPY_PRICE = 3e-5 / 32  # the least 1 - cosine that one copy has to save
_COMPENSATED = 0.5  # the share of weight-rounding error that compensation leaves
# Clipping is far worse than its squared error suggests: it hits many tokens of an image at once, all in one direction,
# and hits the very features that the image is recognised by. New images also reach further than those seen.
_CLIP_CAUTION = 100.0
_MAP_CAUTION = 10.0  # times that, as the pixels around a feature map's extreme are nearly as large
HEADROOM = 1.15
_LEAST_LOWERING = 4.0  # of a copy ahead of GELU, which is then zero for the neuron's ordinary values
_FINEST_STEP = 2.0**-14  # TensorRT multiplies by its reciprocal, which has to fit FP16
FP8_HEADROOM = 2.0  # costs a float format nothing


@dataclass(frozen=True)
class Balance:
    """The layer reads (x - centre) / divisor, rounded on `grid`."""

    centre: Tensor
    divisor: Tensor
    grid: InputGrid


def balance_linear_input(weight: Tensor, seen: Statistics, format: Format, *, centred: bool = True) -> Balance:
    """For an input whose producer can absorb a factor, and if `centred` an offset, for each channel."""
    ones, zeros = torch.ones_like(seen.mean), torch.zeros_like(seen.mean)
    if not format.is_integer:
        return _fp8_balance(seen, seen.mean if centred else zeros, format)
    steady = min(2, seen.images - 1)  # the images beyond it show how far new ones may reach
    highest, lowest = seen.highest[:, steady], seen.lowest[:, steady]
    centre = (highest + lowest) / 2 if centred else zeros
    spread = _floored(torch.maximum(highest - centre, centre - lowest))
    reach = torch.cat([seen.highest - centre[:, None], centre[:, None] - seen.lowest], dim=1) * HEADROOM
    importance = weight.square() @ seen.sensitivity
    pull = _floored(importance.sqrt())
    magnitude = weight.abs()
    best = None
    for strength in _SMOOTHING_STRENGTHS:
        divisor = spread**strength / pull ** (1 - strength) if strength else ones
        divisor = (divisor / divisor.median()).clamp(1 / _SMOOTHING_LIMIT, _SMOOTHING_LIMIT)
        error, limit = _best_clip(reach / divisor[:, None], importance * divisor.square(), seen)
        weight_steps = (magnitude * divisor[:, None]).amax(0) / format.weight_limit
        weight_noise = (seen.variance / divisor.square()).sum() * (weight_steps.square() @ seen.sensitivity) / 12
        error += _COMPENSATED * float(weight_noise)
        if best is None or error < best[0]:
            best = error, divisor, limit
    assert best is not None
    return Balance(centre, best[1], InputGrid(input_scale(best[2] / HIGHEST_CODE, format)))


def balance_gelu_output(weight: Tensor, seen: Statistics, format: Format, *, may_copy: bool = True) -> Balance:
    """GELU's output lies in [-0.17, max] and nothing can be folded through it, so its outlier neurons are copied.

    A CPU's grid also starts at the lowest value. TensorRT has no zero point, and is wrong with a shift in its place.
    """
    ones, zeros = torch.ones_like(seen.mean), torch.zeros_like(seen.mean)
    if not format.is_integer:
        return _fp8_balance(seen, zeros, format)
    floor, tails = min(float(seen.lowest.min()), 0.0), seen.highest * HEADROOM
    importance = weight.square() @ seen.sensitivity
    rounding, clipping = float(importance @ seen.active_share) / 12, importance * _clip_weight(seen)
    reach = float(tails.max()) - floor if format.for_cpu else float(tails.max())
    widest = max(reach, -floor, 1e-6) / format.codes_in_a_range
    options = []
    for scale in {input_scale(widest * 0.9**step, format) for step in range(30)}:
        zero_code = round(LOWEST_CODE - floor / scale) if format.for_cpu else 0
        if zero_code >= HIGHEST_CODE or (LOWEST_CODE - zero_code - 0.5) * scale > floor:
            continue
        worth, neurons, unreached = _copy_candidates(tails, clipping, InputGrid(scale, zero_code), format)
        can_copy = may_copy and (format.for_cpu or HIGHEST_CODE * scale >= _LEAST_LOWERING)
        error = rounding * scale**2 + unreached
        options += [
            (error + float(worth[count:].sum()) + _COPY_PRICE * count, scale, zero_code, neurons[:count].tolist())
            for count in _COPY_COUNTS
            if count <= (len(weight) // 8 if can_copy else 0)
        ]
    _, scale, zero_code, copies = min(options)
    return Balance(zeros, ones, InputGrid(scale, zero_code, tuple(sorted(copies))))


def feature_map_grid(seen: Statistics, format: Format) -> InputGrid:
    """For a tensor beside a convolution, which several layers may read, so that nothing is folded into any of them."""
    if not format.is_integer:
        return _fp8_balance(seen, torch.zeros_like(seen.mean), format).grid
    highest, lowest = seen.highest * HEADROOM, seen.lowest * HEADROOM
    limits = torch.maximum(highest, -lowest).max().clamp(min=1e-6) * 0.95 ** torch.arange(32, device=highest.device)
    tops, bottoms = limits.clamp(max=highest.max().clamp(min=1e-6)), (-limits).clamp(min=lowest.min().clamp(max=0))
    steps = (tops - bottoms if format.for_cpu else limits) / format.codes_in_a_range
    beyond = (torch.cat([highest, -lowest], dim=1) - limits[:, None, None]).clamp(min=0)
    rounding = seen.sensitivity @ seen.active_share * steps.square() / 12
    best = (rounding + _MAP_CAUTION * _clip_weight(seen) * beyond.square().sum(2) @ seen.sensitivity).argmin()
    scale = input_scale(float(steps[best]), format)
    return InputGrid(scale, round(LOWEST_CODE - float(bottoms[best]) / scale) if format.for_cpu else 0)


def _copy_candidates(
    tails: Tensor, clip_weights: Tensor, grid: InputGrid, format: Format
) -> tuple[Tensor, Tensor, float]:
    """Returns the clipping error that each copy would remove, largest first, their neurons, and the error left."""
    laps = torch.arange(_MAX_LAPS + 1, device=tails.device)
    ceilings = grid.scale * (HIGHEST_CODE - grid.zero_code + format.codes_in_a_range * laps)
    over = tails[:, 0] > ceilings[0]
    clipped = torch.zeros(len(tails), len(ceilings), device=tails.device)
    clipped[over] = (tails[over, None] - ceilings[:, None]).clamp(min=0).square().sum(2) * clip_weights[over, None]
    # A neuron that only one image drove that high stands for others not seen yet, so copying it would cure nothing.
    repeatable = tails[:, min(1, tails.shape[1] - 1), None] > ceilings[:-1]
    worth = (clipped[:, :-1] - clipped[:, 1:]) * repeatable
    # Spare copies, needed only for alignment, go to the neurons that come closest to their ceiling.
    rank = torch.where(worth > 0, worth, -ceilings[:-1] / tails[:, :1].clamp(min=1e-9)).flatten()
    best = rank.topk(min(len(rank), _COPY_COUNTS[-1])).indices
    removed = worth.flatten()[best]
    return removed, best // _MAX_LAPS, max(float(clipped[:, 0].double().sum() - removed.double().sum()), 0.0)


def _best_clip(reach: Tensor, importance: Tensor, seen: Statistics) -> tuple[float, float]:
    """Returns the least error from rounding plus clipping, and the limit that gives it."""
    limits = reach.max().clamp(min=1e-6) * 0.95 ** torch.arange(24, device=reach.device)
    clipped = (reach - limits[:, None, None]).clamp(min=0).square().sum(2) @ importance
    error = importance.sum() * (limits / HIGHEST_CODE).square() / 12 + _clip_weight(seen) * clipped
    return float(error.min()), float(limits[error.argmin()])


def _clip_weight(seen: Statistics) -> float:
    return _CLIP_CAUTION / seen.tokens


def _fp8_balance(seen: Statistics, centre: Tensor, format: Format) -> Balance:
    reach = float(torch.maximum(seen.highest[:, 0] - centre, centre - seen.lowest[:, 0]).max())
    return Balance(
        centre, torch.ones_like(centre), InputGrid(input_scale(FP8_HEADROOM * reach / format.weight_limit, format))
    )


def _floored(values: Tensor) -> Tensor:
    """Dead channels get a small share of the largest value instead of zero."""
    return values.clamp(min=max(float(values.max()) * 1e-4, 1e-20))


def input_scale(step: float, format: Format) -> float:
    return float(format.valid_scale(torch.tensor(step if format.for_cpu else max(step, _FINEST_STEP))))
