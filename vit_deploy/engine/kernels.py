"""The kernels that TensorRT chose: from the log of a TensorRT-RTX build, which needs no GPU, or from an engine."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from vit_deploy import progress
from vit_deploy.artefact.manifest import Kernel
from vit_deploy.engine.library import Library
from vit_deploy.errors import MachineLacks

# Narrowest first. The inspector writes a type as "Half" in one layer and "Row major linear FP16 format" in the next.
_PRECISIONS = {
    "fp8": r"fp8",
    "int8": r"\bint8",
    "bf16": r"bf16|bfloat16",
    "fp16": r"fp16|half",
    "fp32": r"fp32|float",
}
_PRODUCT = re.compile(r"gemm|xmma|fusion|correlation|convolution|matrix_?multiply", re.IGNORECASE)
_GENERATED_PRODUCT = re.compile(r"__myl_[A-Za-z]*?Fc")
_LOGGED_KERNEL = re.compile(
    r"Name: (.*?), LayerType: (\w+), Inputs: (.*?), Constants: (.*?), Outputs: (.*?), "
    r"TacticName: (.*?), .*?Metadata:(.*)"
)
_BOOKKEEPING = ("reshape", "cast")  # of a dynamic batch's sizes; real ones are "kgen"
_LOGGED_TENSOR = re.compile(r"Dimensions: \[(.*?)\].*?Datatype: (\w+)")


class _Tensor(NamedTuple):
    is_matrix: bool  # not a scale or a bias
    precision: str | None


def multiply_adds_from_log(listing: str) -> tuple[int, ...]:
    """Returns each kernel's multiply-adds. The batch must have been fixed, so that every dimension is a number."""

    def shapes(text: str) -> list[list[int]]:
        return [[int(size) for size in re.findall(r"\d+", dims)] for dims, _ in _LOGGED_TENSOR.findall(text)]

    counts = []
    for kernel, row in zip(from_log(listing), _logged_rows(listing), strict=True):
        inputs, constants, outputs = map(shapes, row[2:5])
        weights = [dims for dims in constants if sum(size > 1 for size in dims) > 1]
        counts.append(_multiply_adds(kernel.kind, inputs, weights, outputs[0]))
    return tuple(counts)


def _multiply_adds(kind: str, inputs: list[list[int]], weights: list[list[int]], output: list[int]) -> int:
    if kind == "other":
        return 0
    sizes, written = [math.prod(dims) for dims in inputs if dims[-1:] != [1]], math.prod(output)
    if kind == "attention":  # each query meets every key and value, and the queries are as large as the output
        return output[-2] * (sum(sizes) - written)
    # The sizes of a product's three matrices multiply to its work squared, however they are transposed.
    if not weights:
        return math.isqrt(sizes[0] * sizes[1] * written // math.prod(output[:-2]))
    # A fused residual is an input too, and may be listed first. It has the output's size.
    operand = next((size for size in sizes if size != written), written)
    return math.isqrt(operand * math.prod(weights[0]) * written)


def _logged_rows(listing: str) -> list[tuple[str, ...]]:
    rows = _LOGGED_KERNEL.findall(listing)
    return [row for row in rows if _LOGGED_TENSOR.search(row[4]) and row[1] not in _BOOKKEEPING]


def from_log(listing: str) -> tuple[Kernel, ...]:
    def tensors(text: str) -> list[_Tensor]:
        return [_tensor(re.findall(r"-?\d+", dims), dtype) for dims, dtype in _LOGGED_TENSOR.findall(text)]

    return tuple(
        _kernel(name, kind, tactic, tensors(inputs), tensors(constants), metadata)
        for name, kind, inputs, constants, _, tactic, metadata in _logged_rows(listing)
    )


def from_engine(library: Library, engine: Any) -> tuple[Kernel, ...]:
    """Returns none if the inspector's answer cannot be read. The list only describes the engine, which is whole."""
    try:
        inspector = library.checked(engine.create_engine_inspector(), "inspect the engine")
        return from_inspector(inspector.get_engine_information(library.trt.LayerInformationFormat.JSON))
    except (MachineLacks, ValueError, LookupError, TypeError, AttributeError) as error:
        progress.note(f"{library.title} {library.version} lists its kernels in a form that cannot be read: {error!r}")
        return ()


def from_inspector(information: str) -> tuple[Kernel, ...]:
    def tensors(layer: dict[str, Any], key: str) -> list[_Tensor]:
        return [
            _tensor(tensor.get("Dimensions", ()), tensor.get("Format/Datatype") or tensor.get("Datatype", ""))
            for tensor in layer.get(key, ())
        ]

    listed = json.loads(information, strict=False)["Layers"]  # its metadata holds raw control characters
    layers = [layer if isinstance(layer, dict) else {"Name": layer} for layer in listed]
    return tuple(
        _kernel(
            name=str(layer["Name"]),
            layer_type=layer.get("LayerType", ""),
            tactic=layer.get("TacticName", ""),
            inputs=tensors(layer, "Inputs"),
            constants=tensors(layer, "Constants") if "Constants" in layer else None,
            metadata=layer.get("Metadata", ""),
        )
        for layer in layers
        if layer.get("Outputs") != []
    )


def _kernel(
    name: str,
    layer_type: str,
    tactic: str,
    inputs: Sequence[_Tensor],
    constants: Sequence[_Tensor] | None,
    metadata: str,
) -> Kernel:
    order = list(_PRECISIONS)
    precision = min((tensor.precision for tensor in inputs if tensor.precision), key=order.index, default=None)
    nodes = tuple(re.findall(r"\[ONNX Layer: (.*?)\]", metadata))
    if "mha" in (tactic or name).lower():
        return Kernel(name=name, kind="attention", precision=precision, nodes=nodes)
    if not (_PRODUCT.search(f"{layer_type} {tactic}") or _GENERATED_PRODUCT.match(name)):
        return Kernel(name=name, kind="other", precision=precision, nodes=nodes)
    if precision and constants is not None:  # TensorRT 10 lists no weights
        # A product is as wide as its wider operand. Beside a constant weight, a wider input is only a residual.
        weights, computed = (
            [t.precision for t in found if t.is_matrix and t.precision] for found in (constants, inputs)
        )
        precision = max([precision, *(weights[:1] or computed[:2])], key=order.index)
    return Kernel(name=name, kind="product", precision=precision, nodes=nodes)


def _tensor(dims: Sequence[int | str], dtype: str) -> _Tensor:
    precision = next((name for name, pattern in _PRECISIONS.items() if re.search(pattern, dtype.lower())), None)
    return _Tensor(sum(int(size) != 1 for size in dims) > 1, precision)
