"""A module of the user's own, cut at its backbone's blocks: we run those, and the rest is traced as it is.

Every block is replaced by one that hands over our tokens. So the module may reach its backbone in any way that it
likes, and the library's own final norm and pooling go on running.
"""

import copy
import dataclasses
import hashlib
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.spec import ModuleReads, Outputs
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory
from vit_deploy.reference.assemble import LUMA
from vit_deploy.reference.backbones import blocks_of
from vit_deploy.reference.source_check import summary
from vit_deploy.reference.vit import ViT

_TOLERANCE = 1e-3  # relative, after all the blocks: rounding adds up, and the source check has held each block closer


class Tail(nn.Module):
    def __init__(self, module: nn.Module, path: str, in_tuple: bool) -> None:
        super().__init__()
        inner = [part for block in blocks_of(module.get_submodule(path)) for part in block.children()]
        self.module = copy.deepcopy(module, {id(part): nn.Identity() for part in inner})
        self.hand_overs = []
        for block in blocks_of(self.module.get_submodule(path)):
            block.forward = _HandOver(in_tuple)  # its class stays, since libraries look for it
            self.hand_overs.append(block.forward)

    def forward(self, pixel_values: Tensor, given: Mapping[int, Tensor]) -> tuple[Tensor, ...]:
        try:
            for index, tokens in given.items():
                self.hand_overs[index].tokens = tokens
            return tuple(_named(self.module(pixel_values)).values())
        finally:
            for hand_over in self.hand_overs:
                hand_over.tokens = None


class _HandOver:
    """With no tokens to give, nothing reads this block, and it passes its input on."""

    def __init__(self, in_tuple: bool) -> None:
        self.in_tuple = in_tuple
        self.tokens: Tensor | None = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        tokens = next(iter((*arguments, *named.values()))) if self.tokens is None else self.tokens
        return (tokens,) if self.in_tuple else tokens


class Judge(nn.Module):
    """The user's module itself, called as the reference ViT is."""

    def __init__(self, module: nn.Module, vit: ViT) -> None:
        super().__init__()
        self.module, self.vit = module, vit

    def forward(self, pixel_values: Tensor, outputs: Outputs, taps: list[Tensor] | None = None) -> dict[str, Tensor]:
        assert outputs.module is not None
        results = dict(zip(outputs.module.names, _named(self.module(pixel_values)).values(), strict=True))
        ours = tuple(name for name in outputs.names if name not in results)
        if ours or taps is not None:
            results |= self.vit(pixel_values, dataclasses.replace(outputs, names=ours), taps)
        return {name: results[name] for name in outputs.names}


@dataclasses.dataclass(frozen=True)
class OwnModule:
    judge: Judge
    tail: Tail
    reads: ModuleReads
    shapes: tuple[tuple[int, ...], ...]  # of its outputs, without the batch
    unnamed: bool  # it returns one bare tensor
    gives_scores: bool  # its logits, if it has any, are probabilities already


def private_copy(module: nn.Module) -> nn.Module:
    if module.training:
        progress.note(f"{type(module).__name__} is in training mode, so a copy is exported in evaluation mode.")
    with _blaming(module, "be copied"):
        return copy.deepcopy(module).to("cpu", torch.float32).eval().requires_grad_(False)


def weight_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()


@torch.no_grad()
def cut(module: nn.Module, path: str, vit: ViT, pixel_values: Tensor, *, grey: bool) -> OwnModule:
    """Raises unless our blocks and the module's own remainder give its answers for these images."""
    name, taps = type(module).__name__, list[Tensor]()
    if grey:
        module.register_forward_pre_hook(_to_grey)
    returned, calls, last_linears = _watched(module, path, pixel_values)
    with _blaming(module, "run on one image"):
        alone, again = _named(module(pixel_values[:1])), _named(module(pixel_values))
    expected = _named(returned)
    for key, value in expected.items():
        if not value.isfinite().all():
            raise BadInput(f"{name} returns NaN or infinity in {key or 'its output'}, even in FP32. Check its weights.")
        if not value.equal(again[key]):
            raise BadInput(f"{name} answers at random, even in evaluation mode.\nTurn off the dropout in its forward.")
        if len(value) != len(pixel_values) or alone[key].shape != value[:1].shape or not _close(alone[key], value[:1]):
            raise BadInput(f"{name}'s {key or 'output'} is not one row for each image, whatever the others are.")

    vit(pixel_values, Outputs(names=(), judged=(), pool=vit.arch.pool), taps)
    for index, outputs in calls.items():
        if len(outputs) > 1:
            raise BadInput(f"{name} runs {path or 'its backbone'} {len(outputs)} times, and an export runs it once.")
        if not _close(taps[index], outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0]):
            cause = "the pixels before its backbone sees them, or " * (index == 0)
            raise BadInput(
                f"{name} changes {cause}the tokens on their way through block {index} of {path or 'its backbone'}.\n"
                "Only what follows the blocks can be traced. Give any resizing and normalisation as `preprocessing`."
            )
    if not calls:
        raise BadInput(f"{name} holds the backbone {path}, and its forward does not run it.")

    with _blaming(module, "run without the inner layers of its backbone's blocks"):
        tail = Tail(module, path, not isinstance(next(iter(calls.values()))[0], Tensor))
        given = {index: taps[index] for index in calls}
        ours = tail(pixel_values, given)
    if not all(map(_close, ours, expected.values())):
        raise BadInput(f"{name} reads more of its backbone's blocks than the tokens that leave them.")
    names = _output_names(expected, last_linears)
    reads = _reads(tail, pixel_values, given, ours, vit.arch.prefix_tokens, names)
    with tracing(module):
        batch = {0: torch.export.Dim("batch")}
        read = {index: given[index].contiguous() for index in reads.blocks}
        torch.export.export(tail, (pixel_values, read), dynamic_shapes=(batch, dict.fromkeys(read, batch)))
    scores = dict(zip(names, expected.values(), strict=True)).get("logits", next(iter(expected.values())))
    return OwnModule(
        judge=Judge(module, vit),
        tail=tail,
        reads=reads,
        shapes=tuple(tuple(value.shape[1:]) for value in expected.values()),
        unnamed=list(expected) == [""],
        gives_scores=not _is_among(scores, last_linears) and bool(((scores >= 0) & (scores <= 1)).all()),
    )


def _to_grey(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (sum(share * channel for share, channel in zip(LUMA, inputs[0].split(1, dim=1), strict=True)),)  # type: ignore[return-value]


def tracing(module: nn.Module) -> Any:
    cure = "Its forward must not branch on values, leave PyTorch, or assume a batch size."
    return _blaming(module, "be traced", cure)


@contextmanager
def _blaming(module: nn.Module, action: str, cure: str = "") -> Iterator[None]:
    """The user's code may raise anything. The error names the last line of it that ran."""
    try:
        with naming_lack_of_memory():
            yield
    except VitDeployError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        ours = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), "<"
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not frame.filename.startswith(ours)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}, {frames[-1].line}" if frames else ""
        raise BadInput(f"{type(module).__name__} cannot {action}{place}: {summary(cause)}\n{cure}".strip()) from error


def _watched(module: nn.Module, path: str, pixel_values: Tensor) -> tuple[Any, dict[int, list[Any]], list[Tensor]]:
    """What it returns, what each block that ran returned, and the rows that its linear layers made."""
    calls: dict[int, list[Any]] = {}
    rows: list[Tensor] = []
    indices = {block: index for index, block in enumerate(blocks_of(module.get_submodule(path)))}

    def record(layer: nn.Module, _: Any, output: Any) -> None:
        if layer in indices:
            calls.setdefault(indices[layer], []).append(copy.deepcopy(output))
        elif output.ndim == 2:
            rows.append(output.clone())

    with ExitStack() as hooks, _blaming(module, f"run on images of shape {list(pixel_values.shape)}"):
        for layer in module.modules():
            if layer in indices or isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(record))
        return module(pixel_values), calls, rows


def _named(returned: Any, name: str = "") -> dict[str, Tensor]:
    """Each tensor under its keys, fields or places, joined by underscores."""
    if isinstance(returned, Tensor):
        if not returned.is_floating_point() or not returned.ndim:
            raise BadInput(
                f"The module's {name or 'output'} is {returned.dtype} of shape {list(returned.shape)}.\n"
                "Return floating-point values, a row for each image, such as the scores in place of their argmax."
            )
        return {name: returned[:, None] if returned.ndim == 1 else returned}
    if isinstance(returned, Mapping):
        parts = dict(returned)
    elif dataclasses.is_dataclass(returned):
        parts = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    elif isinstance(returned, tuple | list):
        parts = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    elif returned is None and name:
        return {}
    else:
        raise BadInput(f"The module's {name or 'output'} is a {type(returned).__name__}, not a tensor.")
    found: dict[str, Tensor] = {}
    for key, part in parts.items():
        found |= _named(part, f"{name or 'output'}_{key}" if name or isinstance(key, int) else str(key))
    return found


def _output_names(outputs: Mapping[str, Tensor], last_linears: list[Tensor]) -> tuple[str, ...]:
    if not outputs:
        raise BadInput("The module returns no tensor.")
    if (only := outputs.get("")) is not None:
        return ("output" if only.ndim > 2 else "logits" if _is_among(only, last_linears) else "embedding",)
    names = []
    for name, value in outputs.items():
        if name in ("pixels", "pixel_values") or (name in ("logits", "embedding") and value.ndim > 2):
            progress.note(f"The module's {name} is exported as {name}_map: the runtime has another use for that name.")
            name += "_map"
        names.append(name)
    return tuple(names)


def _reads(
    tail: Tail,
    pixels: Tensor,
    given: dict[int, Tensor],
    answers: tuple[Tensor, ...],
    first: int,
    names: tuple[str, ...],
) -> ModuleReads:
    """What is read is what changes an answer when it is spoilt."""

    def matters(block: int, rows: slice) -> bool:
        spoilt = given[block].clone()
        spoilt[:, rows] = torch.nan
        try:
            return not all(map(torch.equal, tail(pixels, given | {block: spoilt}), answers))
        except Exception:  # a check of its own saw the NaN
            return True

    blocks = tuple(block for block in sorted(given) if matters(block, slice(None)))
    if not blocks:
        raise BadInput("Nothing that the module returns depends on its backbone.")
    prefix, patches = (matters(blocks[-1], rows) for rows in (slice(first), slice(first, None)))
    return ModuleReads(blocks=blocks, prefix=prefix, patches=patches, names=names)


def _is_among(value: Tensor, candidates: list[Tensor]) -> bool:
    return any(map(value.equal, candidates))


def _close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _TOLERANCE * expected.norm() + 1e-6)
