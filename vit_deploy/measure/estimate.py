"""Estimates a plan's time from its kernels and a card's published rates. No figure from here is a measurement.

A kernel takes a fixed time, plus the longer of its arithmetic and its memory traffic. The three constants are fitted to
published times by `benchmarks/estimates.py`, which also prints the error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vit_deploy.artefact.spec import Architecture
from vit_deploy.engine.kernels import Work
from vit_deploy.engine.library import version_numbers


@dataclass(frozen=True)
class Constants:
    kernel_us: float = 7.0
    arithmetic: float = 0.3  # the share of the published rate that kernels reach
    memory: float = 1.0


FITTED = Constants()
_CACHE_SPEED = 3  # times that of memory
_RELATIVE_RATES = {"int8": 2, "fp8": 2, "fp32": 1 / 4}  # to FP16's


@dataclass(frozen=True)
class Card:
    name: str
    compute_capability: str
    teraflops: float  # dense FP16
    gigabytes_a_second: float
    cache_megabytes: float

    def milliseconds(self, kernels: Iterable[Work], constants: Constants = FITTED) -> float:
        total = 0.0
        for work in kernels:
            rate = self.teraflops * 1e12 / 2 * _RELATIVE_RATES.get(str(work.precision), 1) * constants.arithmetic
            cached = work.tensor_bytes <= self.cache_megabytes * 1e6  # weights are read once, so they never are
            traffic = work.weight_bytes + work.tensor_bytes / (_CACHE_SPEED if cached else 1)
            seconds = max(work.multiply_adds / rate, traffic / (self.gigabytes_a_second * 1e9 * constants.memory))
            total += constants.kernel_us / 1e3 + seconds * 1e3
        return total


CARDS = (  # the first of a compute capability stands for it
    Card("T4", "7.5", 65, 320, 4),
    Card("A100", "8.0", 312, 1555, 40),
    Card("A10", "8.6", 125, 600, 6),
    Card("L40S", "8.9", 362, 864, 96),
    Card("L4", "8.9", 121, 300, 48),
    Card("RTX 6000 Ada", "8.9", 364, 960, 96),
    Card("H100", "9.0", 989, 3350, 50),
    Card("RTX 5090", "12.0", 209, 1792, 96),
)
_USUAL = "8.9"


def card_for(capabilities: Sequence[str], gpu_name: str | None = None) -> Card:
    """That very card if it is listed, or else one as near as possible to the oldest that the plan is for."""
    words = f" {(gpu_name or '').replace('-', ' ')} "
    if named := next((card for card in CARDS if f" {card.name} " in words), None):
        return named
    oldest = min(map(version_numbers, capabilities or [_USUAL]))
    older = [card for card in CARDS if version_numbers(card.compute_capability) <= oldest] or [CARDS[0]]
    return max(older, key=lambda card: version_numbers(card.compute_capability))


def gain_from_8_bits(arch: Architecture, precision: str, batch: int, card: Card) -> float:
    """How many times faster a block is than in FP16, for when only one of the two has been compiled."""
    return card.milliseconds(_block(arch, "fp16", batch)) / card.milliseconds(_block(arch, precision, batch))


def _block(arch: Architecture, precision: str, batch: int) -> Iterator[Work]:
    """As TensorRT-RTX compiles it: an FP16 product absorbs its bias, GELU and residual, and an 8-bit one does not."""
    rows, width, size = batch * arch.tokens, arch.width, 2 if precision == "fp16" else 1
    for inputs, outputs in ((width, 3 * width), (width, width), (width, arch.mlp_width), (arch.mlp_width, width)):
        yield Work(rows * inputs * outputs, precision, inputs * outputs * size, rows * (inputs * size + outputs * 2))
        if size == 1 or outputs == width:  # after proj and fc2 there is a norm to run anyway
            yield Work(0, None, 0, rows * outputs * (4 if size == 2 else 7 if outputs == width else 3))
    yield Work(2 * rows * arch.tokens * width, precision, 0, 4 * rows * width * size)
