"""A model as its own library runs it: a transform, a module, and what each output means. It judges every export."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.outputs import Kind, OutputSpec
from vit_deploy.artefact.spec import Origin, Preprocessing
from vit_deploy.artefact.text import Cleaning
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import name_of
from vit_deploy.sources.pixels import with_model_channels
from vit_deploy.sources.transforms.held import HeldTransform
from vit_deploy.sources.transforms.transform import Transform

Size = tuple[int, int]
Run = Callable[[Any, Tensor], dict[str, Tensor]]
# Takes one image's outputs, the photograph's size and perhaps a threshold, and answers in transformers' form.
Decoder = Callable[[Mapping[str, Tensor], Size, float | None], Any]

HEAD_ONLY = ("_prefix", "_pooler", "_unprojected")  # what a library gives for a head to read, and not as an output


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

    def at_unit_length(self) -> "TextTower":
        module = TextModule(self.module, lambda tower, ids: F.normalize(tower(ids), dim=1))
        return replace(self, embed=lambda texts: F.normalize(self.embed(texts), dim=1), module=module)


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
    channels: int = 3  # that its first layer takes
    class_token: bool = True  # without one, any prefix tokens are registers
    promises_head: bool = False  # its config says that it is a classifier
    class_token_heads: tuple[str, ...] = ()  # the names of a head that its class gives the class token to
    labels: tuple[str, ...] = ()
    on_imagenet: bool = False  # timm's configs leave ImageNet's class names out
    head_kind: Kind = "classes"
    unfilled: tuple[str, ...] = ()  # parameters that the weights lack, which are NaN so that any use of them shows

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @staticmethod
    def run(module: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        """Returns the named outputs. An encoder's are `embedding`, `tokens`, `_prefix` and perhaps `logits`."""
        raise NotImplementedError

    def transform(self, size: Size | None) -> Transform:
        """Returns the library's own code for preparing an image, at `size` if it can be told one."""
        raise NotImplementedError

    def library_transform(self, call: Any) -> Transform:
        """Every library drops a file's alpha as it opens it, before its transform sees the image."""
        return Transform.of(call, f"The image transform of {self.library}", "L" if self.channels == 1 else "RGB")

    def kind_of(self, name: str, shape: Sequence[int]) -> Kind:
        """Returns what the library says that one of `run`'s outputs is."""
        kinds: dict[str, Kind] = {"logits": self.head_kind, "embedding": "embedding", "tokens": "tokens"}
        return kinds.get(name, "raw")

    def post_processor(self, name: str) -> Callable[..., Any] | None:
        """Returns the library's own function of that name for turning outputs into answers, if it has one."""
        return None

    def resized(self, size: Size) -> nn.Module:
        """Returns a module that takes this size, and leaves this one as it is."""
        return self.module

    def text_tower(self, module: Any) -> TextTower:
        """Returns the text half of `module`, which is this model at the size that is exported."""
        raise BadInput("This checkpoint has no text tower, as whole CLIP, SigLIP and open_clip models have.")


class SourceModule(nn.Module):
    """Takes a batch of normalised RGB images, and returns the named outputs."""

    def __init__(
        self,
        module: nn.Module,
        run: Run,
        preprocessing: Preprocessing,
        head: nn.Module | None = None,
        *,
        has_logits: bool = True,
        unit_embedding: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.run, self.preprocessing = module, run, preprocessing
        self.head = head  # a layer after the library's outputs, which makes the logits
        self.has_logits, self.unit_embedding = has_logits, unit_embedding

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return self.as_the_source_does(with_model_channels(pixel_values, self.preprocessing))

    def as_the_source_does(self, transformed: Tensor) -> dict[str, Tensor]:
        """Takes what the source's own transform makes, in the model's own channels."""
        encoded = self.run(self.module, transformed)
        outputs = ({"logits": self.head(encoded)} if self.head else {}) | encoded
        if self.unit_embedding:
            outputs["embedding"] = F.normalize(outputs["embedding"], dim=1)
        left_out = HEAD_ONLY if self.has_logits else (*HEAD_ONLY, "logits")
        return {name: value for name, value in outputs.items() if name not in left_out}

    def around(self, module: nn.Module) -> "SourceModule":
        """Returns the same with another copy of the library's model, such as one for another size."""
        settings = {"has_logits": self.has_logits, "unit_embedding": self.unit_embedding}
        return SourceModule(module, self.run, self.preprocessing, self.head, **settings)


@dataclass(frozen=True, kw_only=True)
class Source:
    transform: HeldTransform
    module: SourceModule  # FP32, on the CPU, in evaluation mode
    outputs: dict[str, OutputSpec]  # in the module's order
    decoders: dict[str, Decoder]  # the source's own, for each output that gives boxes, a mask or depths
    origin: Origin  # its weight hash is empty unless the module is the user's own
    library: str  # with its version
    class_token: bool = True
    graph: Path | None = None  # the file, if the module only runs another tool's ONNX graph
    takes_one_image: bool = False  # and that has a fixed batch of 1
    is_own: bool = False  # the user's own forward makes and names the outputs
    borrowed: bool = False  # the module is the caller's and not a copy, so nothing may change it
    stored: tuple[nn.Module, Size] | None = None  # the model at the size of its stored positions, if that is another
    stored_size: Size | None = None  # that the positions of the library's model in it were trained for
    patch_size: int | None = None  # of that model, if it is a plain ViT
    text_tower: TextTower | None = None

    @property
    def name(self) -> str:
        return name_of(self.module.module)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.transform.preprocessing

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: output.shape for name, output in self.outputs.items()}

    def at_stored_size(self) -> "Source | None":
        if self.stored is None:
            return None
        inner, size = self.stored
        transform = replace(self.transform, preprocessing=self.preprocessing.at(size))
        return replace(self, module=self.module.around(inner), transform=transform)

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


def head_kind_of(problem_type: object) -> Kind:
    """Returns what transformers takes the logits of a config's `problem_type` for."""
    kinds: dict[object, Kind] = {"multi_label_classification": "multi-label", "regression": "scores"}
    return kinds.get(problem_type, "classes")


def library_of(module: object) -> str:
    return type(module).__module__.partition(".")[0]
