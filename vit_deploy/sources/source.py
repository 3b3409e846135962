"""A model as its own library runs it. Every export is held to its answers."""

import copy
import hashlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.spec import Origin, Preprocessing, Scoring
from vit_deploy.artefact.text import Cleaning
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory

Size = tuple[int, int]
Channels = Literal["rgb", "bgr", "grey"]
Run = Callable[[Any, Tensor], dict[str, Tensor]]
Transform = Callable[[Image.Image], Tensor]

LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in Pillow's grey


@dataclass(frozen=True, kw_only=True)
class TextTower:
    """The text half of a model such as CLIP."""

    tokenize: Callable[[Sequence[str]], Tensor]  # the library's ids, padded and cut as the model was trained
    is_too_long: Callable[[Sequence[str]], list[bool]]
    embed: Callable[[Sequence[str]], Tensor]  # by the library's own code, and not normalised
    module: nn.Module  # gives the same from the ids alone
    portable_tokenizer: Callable[[], tuple[Any, tuple[Cleaning, ...]]]  # for the runtime, with what comes before it
    max_tokens: int
    logits: Callable[[Sequence[str], Tensor], Tensor]  # of images for texts, by the library's own forward pass
    scale: float
    bias: float | None


class TextModule(nn.Module):
    """Makes a module of a function that runs the model's text tower."""

    def __init__(self, model: nn.Module, run: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.run = model, run
        self.training = False

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.run(self.model, input_ids)


class LibraryModel:
    """A module, and what its library says about it. Each library's file has a subclass."""

    library: str  # with its version
    family: str
    stored_size: Size | None = None  # that its positions were trained for
    patch_size: int | None = None  # of a plain ViT
    channels: Channels = "rgb"
    pads: bool = False  # its processor pads images to a square, which we stretch
    class_token: bool = True  # without one, any prefix tokens are registers
    promises_head: bool = False  # its config says that it is a classifier
    labels: tuple[str, ...] = ()
    on_imagenet: bool = False  # timm's configs leave ImageNet's class names out
    scoring: Scoring = "softmax"
    unfilled: tuple[str, ...] = ()  # parameters that the weights lack, which are NaN so that any use of them shows

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @staticmethod
    def run(module: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        """Returns the named outputs. An encoder's are `embedding`, `tokens`, `_prefix` and perhaps `logits`."""
        raise NotImplementedError

    def preprocessing(self, size: Size | None) -> Preprocessing:
        """Returns the library's preprocessing, at its own size or adapted to another."""
        raise NotImplementedError

    def transform(self, size: Size) -> Transform:
        """Returns the library's own code for that, at `size` if it can be told one."""
        raise NotImplementedError

    def resized(self, size: Size) -> nn.Module:
        """Returns a module that takes this size, and leaves this one as it is."""
        return self.module

    def text_tower(self, module: Any) -> TextTower:
        """Returns the text half of `module`, which is this model at the size that is exported."""
        raise BadInput("This checkpoint has no text tower, as whole CLIP, SigLIP and open_clip models have.")


class SourceModule(nn.Module):
    """Takes a batch of normalised RGB images, and returns the named outputs."""

    def __init__(self, module: nn.Module, run: Run, channels: Channels = "rgb") -> None:
        super().__init__()
        self.module, self.run, self.channels = module, run, channels
        self.head: nn.Module | None = None  # a layer after the library's outputs, which makes the logits
        self.has_logits = True

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return self.finished(self.encode(pixel_values))

    def prepared(self, pixel_values: Tensor) -> Tensor:
        """Returns the images with the channels that the model takes."""
        if self.channels == "grey":
            return (pixel_values * pixel_values.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        return pixel_values.flip(1) if self.channels == "bgr" else pixel_values

    def encode(self, pixel_values: Tensor) -> dict[str, Tensor]:
        """Returns the library's outputs. Those whose names start with an underscore are only for a head to read."""
        return self.run(self.module, self.prepared(pixel_values))

    def finished(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = ({"logits": self.head(encoded)} if self.head else {}) | encoded
        return {
            name: value for name, value in outputs.items() if name[0] != "_" and (self.has_logits or name != "logits")
        }


@dataclass(frozen=True, kw_only=True)
class Source:
    module: SourceModule  # FP32, on the CPU, in evaluation mode
    preprocessing: Preprocessing
    shapes: dict[str, tuple[int, ...]]  # of its outputs, in order and without the batch
    labels: tuple[str, ...]  # one for each class of its logits
    output_labels: dict[str, tuple[str, ...]]  # likewise, of its other heads
    scoring: Scoring
    origin: Origin  # its weight hash is empty unless the module is the user's own
    check: SourceCheck  # what has been compared so far
    class_token: bool = True
    graph: Path | None = None  # the file, if the module only runs another tool's ONNX graph
    is_own: bool = False  # the user's own forward makes and names the outputs
    unnamed: bool = False  # and it returns one bare tensor
    borrowed: bool = False  # the module is the caller's and not a copy, so nothing may change it
    stored: tuple[nn.Module, Size] | None = None  # the model at the size of its stored positions, if that is another
    text_tower: TextTower | None = None

    def at_stored_size(self) -> "Source | None":
        if self.stored is None:
            return None
        (inner, size), like = self.stored, self.module
        module = SourceModule(inner, like.run, like.channels)
        module.head, module.has_logits = like.head, like.has_logits
        return replace(self, module=module, preprocessing=replace(self.preprocessing, size=size, resize_to=size))

    def module_hash(self) -> str:
        """Returns the SHA-256 of the module's own tensors, before any adapter was merged or any size changed."""
        return self.origin.weight_hash or hash_of(
            self.stored[0] if self.stored else self.module.module, self.module.head
        )


def hash_of(module: nn.Module, head: nn.Module | None = None) -> str:
    digest = hashlib.sha256()
    for _, tensor in [*sorted(module.state_dict().items()), *(head.state_dict().items() if head else ())]:
        digest.update(tensor.contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()


def sharing_weights(module: Any) -> Any:
    """Returns a copy whose layers can be replaced, and which takes no memory for its tensors."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def resize_positions(table: Tensor, old: Size, new: Size, patch: int, align_corners: bool = False) -> Tensor:
    """Resizes [1, tokens, width] positions from one image size to another, where the model's library cannot."""
    before, after = ([side // patch for side in size] for size in (old, new))
    prefix, patches = table.tensor_split([table.shape[1] - before[0] * before[1]], dim=1)
    planes = F.interpolate(patches.mT.unflatten(2, before), after, mode="bicubic", align_corners=align_corners)
    return torch.cat([prefix, planes.flatten(2).mT], dim=1)


def scoring_of(problem_type: object) -> Scoring:
    """Returns how transformers scores the logits of a config's `problem_type`."""
    kinds: dict[object, Scoring] = {"multi_label_classification": "sigmoid", "regression": "raw"}
    return kinds.get(problem_type, "softmax")


def library_of(module: object) -> str:
    return type(module).__module__.partition(".")[0]


def name_of(module: object) -> str:
    """Returns what messages call a module: its class, unless it stands for a file."""
    return getattr(module, "file_name", type(module).__name__)


def some(names: Iterable[str], limit: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


@contextmanager
def blaming(subject: object, action: str, cure: str = "") -> Iterator[None]:
    """Turns whatever a library or the user's code raises into an error that names the last line of it that ran."""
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
        name = subject if isinstance(subject, str) else name_of(subject)
        raise BadInput(f"{name} cannot {action}{place}: {summary(cause)}\n{cure}".strip()) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps the libraries' own warnings, reports and progress bars off the terminal, and their random numbers apart."""
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("transformers", "timm", "open_clip", "torch"))
    }
    unseen = io.StringIO()
    with warnings.catch_warnings(), redirect_stdout(unseen), redirect_stderr(unseen), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
