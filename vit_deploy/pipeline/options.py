"""Turns export's options, as typed on a command line or passed from Python, into checked values."""

import difflib
import fnmatch
import os
import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.metrics import WORST_COSINE
from vit_deploy.artefact.precisions import MERGED_MIN_COSINE, Precision
from vit_deploy.artefact.spec import FREE, Preprocessing, TensorSpec, is_whole_number
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import Size
from vit_deploy.pipeline.arguments import Kinds, Listed, Weights
from vit_deploy.runtime.backends.ort import require_onnxruntime
from vit_deploy.system.files import StrPath
from vit_deploy.system.packages import require

if TYPE_CHECKING:
    from vit_deploy.reference.checkpoint import Checkpoint

_SIZE = re.compile(r"([1-9][0-9]{0,5})(?:\s*[xX]\s*([1-9][0-9]{0,5}))?")


def require_export_extra() -> None:
    require_onnxruntime()
    for module in ("onnx", "onnx_ir", "safetensors", "huggingface_hub", "torch", "onnxscript"):
        require(module, "export")


def load_reference(manifest: Manifest, model: Any, weights: Weights, preprocessing: Any = None) -> "Checkpoint":
    """The model that an artefact was exported from."""
    require_export_extra()
    from vit_deploy.reference.loading import reload_checkpoint

    with progress.task("Loading the original model"):
        return reload_checkpoint(manifest, model=model, weights=weights, preprocessing=preprocessing)


def listed(value: Listed) -> list[str]:
    parts = [] if value is None else str(value).split(",") if isinstance(value, str | Real) else value
    return [text for part in parts if (text := str(part).strip())]  # type: ignore[union-attr]


def kinds(value: Kinds) -> dict[str, str]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [text.rpartition("=") for text in listed(value)]
    if not all(output for output, _, _ in pairs) or len({output for output, _, _ in pairs}) < len(pairs):
        raise BadInput(f"`kind` takes OUTPUT=KIND once for an output, such as mask=segmentation, not {value!r}.")
    return {output: kind for output, _, kind in pairs}


def compute_capabilities(value: Listed) -> list[str]:
    """Also the pair that torch.cuda.get_device_capability returns."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(is_whole_number(n) and n < 30 for n in value)
    return [".".join(listed(value))] if is_pair else listed(value)


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise BadInput(f"`{option}` cannot be {value!r}. Choose from {', '.join(choices)}.")


def whole_numbers(option: str, value: Listed, minimum: int) -> list[int]:
    parts = listed(value)
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) >= minimum for part in parts):
        raise BadInput(f"`{option}` takes whole numbers from {minimum} up, separated by commas, not {value!r}.")
    return [int(part) for part in parts]


def image_size(size: Listed) -> tuple[Size | None, tuple[Size, Size] | None]:
    """Returns one size, or the two ends of a range."""
    if size is None:
        return None, None
    if isinstance(size, str) and (pair := re.fullmatch(r"\s*([0-9]+)\s*,\s*([0-9]+)\s*", size)):
        raise BadInput(
            f"`size` {size} is ambiguous.\n"
            f"Write {pair[1]}x{pair[2]} for a height and a width, or {pair[1]}..{pair[2]} for a range."
        )
    ends = [_SIZE.fullmatch(end.strip()) for end in "x".join(listed(size)).split("..")]
    sizes = [(int(end[1]), int(end[2] or end[1])) for end in ends if end]
    if len(sizes) != len(ends) or len(sizes) > 2:
        raise BadInput(
            f"`size` takes one number, HEIGHTxWIDTH or a range, such as 224, 224x336 or 224..896, not {size!r}."
        )
    return (sizes[0], None) if len(sizes) == 1 else (None, (sizes[0], sizes[1]))


def graph_path(out: StrPath) -> Path:
    """NAME gives NAME.onnx. An ending that is ours is not doubled, and a name that ends in a slash is a folder."""
    path = Path(out)
    if os.fspath(out).endswith(("/", os.sep)) or path.name in ("", ".."):
        return path / "vit.onnx"
    return path.with_suffix(".onnx") if path.suffix in (".onnx", ".plan") else path.with_name(f"{path.name}.onnx")


def budget(min_cosine: float | None, precision: Precision, merging: bool) -> float:
    if min_cosine is None:
        return MERGED_MIN_COSINE if merging else precision.min_cosine
    if not isinstance(min_cosine, Real) or not WORST_COSINE <= min_cosine < 1:
        raise BadInput(f"`min_cosine` must be at least {WORST_COSINE} and under 1, not {min_cosine!r}.")
    return float(min_cosine)


def agreement_budget(min_agreement: float | None) -> float | None:
    if min_agreement is not None and (not isinstance(min_agreement, Real) or not 0.5 <= min_agreement < 1):
        raise BadInput(f"`min_agreement` is a share, at least 0.5 and under 1, such as 0.99; not {min_agreement!r}.")
    return None if min_agreement is None else float(min_agreement)


def input_spec(preprocessing: Preprocessing, kind: str) -> TensorSpec:
    """Deep images do not fit in bytes."""
    size = (FREE, FREE) if preprocessing.sizes else preprocessing.size
    if kind == "float" or preprocessing.is_deep:
        return TensorSpec("pixel_values", "float32", (preprocessing.input_channels, *size))
    return TensorSpec("pixels", "uint8", (*size, 3))


def select_layers(option: str, patterns: Sequence[str], layers: Sequence[str]) -> frozenset[str]:
    """A pattern names a layer or something that holds layers, perhaps with wildcards or a range such as [4-11]."""
    selected: set[str] = set()
    for pattern in patterns:
        spelt = [name + below for name in _without_range(pattern) for below in ("", ".*")]
        found = {layer for layer in layers if any(fnmatch.fnmatchcase(layer, name) for name in spelt)}
        if not found:
            near = difflib.get_close_matches(pattern, layers, 4, cutoff=0)
            raise BadInput(f"`{option}`: no layer matches {pattern!r}. The nearest names are {', '.join(near)}.")
        selected |= found
    return frozenset(selected)


def _without_range(pattern: str) -> list[str]:
    match = re.fullmatch(r"(.*\.)\[([0-9]{1,3})-([0-9]{1,3})\](\..*|)", pattern)
    return [f"{match[1]}{index}{match[4]}" for index in range(int(match[2]), int(match[3]) + 1)] if match else [pattern]
