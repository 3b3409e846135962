"""The patterns that TensorRT is known to get wrong, each with its source.

`Network.int8_partners` and the quantizer keep them out of a graph. Here they are recognised in a manifest, and in the
kernels that the compiler chose.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vit_deploy.artefact.layer_names import ATTENTION, LINEARS, block_and_part, in_block
from vit_deploy.artefact.manifest import Kernel, Manifest
from vit_deploy.artefact.targets import TENSORRT
from vit_deploy.engine.layers import summarize
from vit_deploy.engine.library import version_numbers

_INT8 = "int8"
_, _PROJ, _FC1, _FC2 = LINEARS
_RF_DETR = "rfdetr 1.13, the notes in export/_tensorrt/quantize.py, measured on an RTX 5070"


@dataclass(frozen=True, kw_only=True)
class Fault:
    pattern: str
    effect: str
    source: str
    oldest_tensorrt: str = "0"  # TensorRT-RTX compiles as the newest does
    is_certain: bool = True  # otherwise exports avoid it, and a file that has it is left to its self-check
    layers: Callable[[Manifest, Sequence[Kernel]], Iterator[str]]  # those of an INT8 graph that have the pattern


def has_gelu(activation: str) -> bool:
    return re.search("gelu|geglu", activation) is not None


def _projections_behind_float_attention(manifest: Manifest, kernels: Sequence[Kernel]) -> Iterator[str]:
    if not manifest.architecture.attention_norm:
        yield from _without_partner(manifest, _PROJ, ATTENTION)
    for kernel in kernels:
        if kernel.kind == "attention" and kernel.precision != _INT8:
            yield from _layers_of(kernel, "QuantizeLinear")


def _products_whose_gelu_is_read_in_float(manifest: Manifest, kernels: Sequence[Kernel]) -> Iterator[str]:
    if has_gelu(manifest.architecture.activation):
        yield from _without_partner(manifest, _FC1, "mlp.norm" if manifest.architecture.mlp_norm else _FC2)
    linears = layers.linear_precisions if (layers := summarize(kernels)) else {}
    shifted = set(_shifted_inputs(manifest, kernels))
    for kernel in kernels:
        if _layers_of(kernel, "Gelu") and not _layers_of(kernel, "QuantizeLinear"):
            products = (layer for layer in _layers_of(kernel, "Add") if linears.get(layer) == _INT8)
            yield from (layer for layer in products if layer.replace(_FC1, _FC2) not in shifted)


def _shifted_inputs(manifest: Manifest, kernels: Sequence[Kernel]) -> Iterator[str]:
    subtracting = (layer for kernel in kernels for layer in _layers_of(kernel, "Sub"))
    return (layer for layer in subtracting if manifest.layer_precisions.get(layer) == _INT8)


FAULTS = (
    Fault(
        pattern="an INT8 projection behind float attention",
        effect="gives wrong values on TensorRT 11, and TensorRT-RTX fuses it in the same way",
        source=_RF_DETR,
        oldest_tensorrt="11",
        layers=_projections_behind_float_attention,
    ),
    Fault(
        pattern="an INT8 product whose GELU is read in FP16",
        effect="gives NaN on TensorRT 10.16 and 11.3",
        source=_RF_DETR,
        layers=_products_whose_gelu_is_read_in_float,
    ),
    Fault(
        pattern="a shift between GELU and the next INT8 layer",
        effect="cost more accuracy than all of INT8 did on TensorRT 11.4",
        source=_RF_DETR,
        oldest_tensorrt="11.4",
        is_certain=False,
        layers=_shifted_inputs,
    ),
)


def find_faults(
    manifest: Manifest, kernels: Sequence[Kernel], library: str, version: str
) -> Iterator[tuple[Fault, list[str]]]:
    """Yields each fault that this release of the library would meet in the graph, with the layers that have it."""
    for fault in FAULTS if manifest.precision == _INT8 else ():
        is_spared = library == TENSORRT.name and version_numbers(version) < version_numbers(fault.oldest_tensorrt)
        if not is_spared and (layers := list(dict.fromkeys(fault.layers(manifest, kernels)))):
            yield fault, layers


def _without_partner(manifest: Manifest, part: str, partner: str) -> Iterator[str]:
    precisions = manifest.layer_precisions
    for layer, precision in precisions.items():
        block, kind = block_and_part(layer)
        if (kind, precision) == (part, _INT8) and precisions.get(in_block(block, partner)) != _INT8:
            yield layer


def _layers_of(kernel: Kernel, operator: str) -> list[str]:
    return re.findall(rf"([\w.]+)/{operator}_", " ".join(kernel.nodes))
