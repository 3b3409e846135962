"""Estimates a plan's time on a GPU that is not here, only to rank candidates. No figure from here is a measurement.

Each kernel takes a fixed time, and the multiply-adds run at a share of the card's published rate. The three constants
are fitted to published times by `benchmarks/cost_model.py`, which prints the error on cards left out of the fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vit_deploy.artefact.layer_names import ATTENTION, LINEARS, WHOLE_MODEL, block_and_part
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.engine.library import version_numbers
from vit_deploy.network.work import layer_work

WORST_ERROR = 1.3  # the factor by which an estimated gain from 8 bits has been off, on a card left out of the fit
# As TensorRT-RTX compiles a block: an FP16 product absorbs its bias, GELU and residual, and an 8-bit one does not.
_KERNELS_IN_A_BLOCK, _MORE_IN_8_BITS, _KERNELS_TO_MERGE = 7, 2, 11


@dataclass(frozen=True)
class Constants:
    kernel_us: float = 6.0
    efficiency: float = 0.32  # the share of the published FP16 rate that a whole network reaches
    gain_in_8_bits: float = 1.7  # of a product's rate


FITTED = Constants()


@dataclass(frozen=True)
class Work:
    """What a network asks of a GPU for one image."""

    kernels: int
    float_multiply_adds: int
    quantized_multiply_adds: int

    @classmethod
    def of(cls, layers: dict[str, int], quantized: set[str]) -> "Work":
        """Counts it from each layer's multiply-adds, and the names of those that are in 8 bits."""
        kernels = _KERNELS_IN_A_BLOCK * sum(name.endswith(ATTENTION) for name in layers)
        kernels += _MORE_IN_8_BITS * sum(name.endswith(LINEARS) for name in quantized) // len(LINEARS)
        kernels += 2 * sum(name.startswith(WHOLE_MODEL) for name in layers)  # a product, and what follows it
        kernels += _KERNELS_TO_MERGE * sum(block_and_part(name)[1] == "merge" for name in layers)
        in_8_bits = sum(layers[name] for name in quantized)
        return cls(kernels, sum(layers.values()) - in_8_bits, in_8_bits)


def work_of(manifest: Manifest, *, in_float: bool = False) -> Work:
    """Returns an artefact's work or, with `in_float`, that of the same network with nothing quantized."""
    layers = layer_work(manifest.architecture, manifest.outputs, manifest.merge_schedule)
    if in_float or not manifest.quantization:
        return Work.of(layers, set())
    return Work.of(layers, {name for name in layers if manifest.layer_precisions.get(name) == manifest.precision})


@dataclass(frozen=True)
class Card:
    name: str
    compute_capability: str
    teraflops: float  # dense FP16, as its maker publishes it

    def milliseconds(self, work: Work, batch: int, constants: Constants = FITTED) -> float:
        multiply_adds = batch * (work.float_multiply_adds + work.quantized_multiply_adds / constants.gain_in_8_bits)
        seconds = 2 * multiply_adds / (self.teraflops * 1e12 * constants.efficiency)
        return work.kernels * constants.kernel_us / 1e3 + seconds * 1e3


CARDS = (  # the first of a compute capability stands for it
    Card("T4", "7.5", 65),
    Card("A100", "8.0", 312),
    Card("A10", "8.6", 125),
    Card("L40S", "8.9", 362),
    Card("L4", "8.9", 121),
    Card("RTX 6000 Ada", "8.9", 364),
    Card("H100", "9.0", 989),
    Card("B200", "10.0", 2250),
    Card("RTX 5090", "12.0", 209),
)
_USUAL = "8.9"


def card_for(capabilities: Sequence[str], gpu_name: str | None = None) -> Card:
    """Returns that very card if it is listed, or else one as near as possible to the oldest that the plan is for."""
    words = f" {(gpu_name or '').replace('-', ' ')} "
    if named := next((card for card in CARDS if f" {card.name} " in words), None):
        return named
    oldest = min(map(version_numbers, capabilities or [_USUAL]))
    older = [card for card in CARDS if version_numbers(card.compute_capability) <= oldest] or [CARDS[0]]
    return max(older, key=lambda card: version_numbers(card.compute_capability))
