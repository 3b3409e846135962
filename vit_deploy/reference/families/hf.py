"""What the configs of all transformers families share."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from vit_deploy.artefact.spec import Activation, Architecture, Scoring
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Positive, Sides, is_grey, pair, settings, square_patch, unsupported
from vit_deploy.reference.repository import Config

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}

_CLASSIFIER = re.compile(r"(ViT|DeiT|Dinov2(WithRegisters)?|DINOv3ViT|CLIP|Siglip)ForImageClassification(WithTeacher)?")
_SCORINGS: dict[str | None, Scoring] = {"multi_label_classification": "sigmoid", "regression": "raw"}

# Settings of derived models that change the arithmetic and leave no trace in the weights.
_FOREIGN_SETTING = re.compile(r"(^|_)(rope|rotary|alibi|relative|window|causal|softcap\w*|rms|qk_?norm)(_|$)")


class Encoder(msgspec.Struct, kw_only=True):
    """transformers leaves default values out of saved configs, so each family subclasses this with its own."""

    hidden_size: Positive = 768
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 12
    intermediate_size: Positive = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-12
    image_size: Sides = 224
    patch_size: Sides = 16
    qkv_bias: bool = True
    head_dim: int | None = None

    def architecture(self, **differences: Any) -> Architecture:
        gated = differences.pop("gated", False)
        activation = ({"silu": "swiglu", "swish": "swiglu"} if gated else _ACTIVATIONS).get(self.hidden_act)
        if activation is None:
            raise unsupported(f"hidden_act = {self.hidden_act}" + " in a gated MLP" * gated)
        if self.head_dim not in (None, self.hidden_size // self.num_attention_heads):
            raise unsupported(f"head_dim = {self.head_dim}, which is not hidden_size / num_attention_heads,")
        shared: dict[str, Any] = {
            "image_size": pair(self.image_size),
            "patch_size": square_patch(self.patch_size),
            "width": self.hidden_size,
            "depth": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "mlp_width": self.intermediate_size,
            "activation": activation,
            "norm_eps": self.layer_norm_eps,
        }
        return Architecture(**shared | differences)

    @property
    def no_bias(self) -> tuple[str, ...]:
        return () if self.qkv_bias else ("attn.qkv",)


E = TypeVar("E", bound=Encoder)


class _Task(msgspec.Struct):
    architectures: list[str] | None = None
    problem_type: str | None = None
    num_channels: int = 3
    id2label: dict[int, str | int] | None = None
    vision_config: dict[str, Any] | None = None
    vision_config_dict: dict[str, Any] | None = None  # older CLIP configs; it wins over vision_config


def encoder(config: Config, kind: type[E], **defaults: Any) -> E:
    """The image tower's settings. One that changes the arithmetic, and that `kind` does not read, is refused."""
    if (config | _image_tower(config)).get("auto_map"):
        raise unsupported("A model with code of its own (auto_map in its config)")
    for key, value in (config | _image_tower(config)).items():
        changed = _FOREIGN_SETTING.search(key) or key in ("quantization_config", "pruned_heads")
        foreign = changed and value and key not in kind.__struct_fields__
        if foreign or (key == "position_embedding_type" and value not in (None, "absolute", "learned")):
            raise unsupported(f"{key} = {value}")
    return settings(defaults | _image_tower(config), kind)


def _image_tower(config: Config) -> Config:
    task = settings(config, _Task)
    if "_vision_" in config["model_type"]:
        return config
    return task.vision_config_dict or task.vision_config or config


def takes_grey(config: Config) -> bool:
    return is_grey(settings(_image_tower(config), _Task).num_channels, "num_channels")


def is_class(config: Config, *endings: str) -> bool:
    return any(name.endswith(endings) for name in settings(config, _Task).architectures or ())


def is_classifier(config: Config) -> bool:
    """Of the library's own class: a user's, however it is named, may read anything."""
    return any(map(_CLASSIFIER.fullmatch, settings(config, _Task).architectures or ()))


def required_head(config: Config) -> tuple[str, ...]:
    classifies = is_class(config, "ForImageClassification", "WithTeacher") and config.get("id2label") != {}
    return ("head.weight",) if classifies else ()


def scoring(config: Config) -> Scoring:
    return _SCORINGS.get(settings(config, _Task).problem_type, "softmax")


def labels(config: Config) -> tuple[str, ...]:
    names = settings(config, _Task).id2label or {}
    if sorted(names) != list(range(len(names))):
        raise BadInput(f"id2label in the model's config must number its {len(names)} classes from 0, with no gaps.")
    return tuple(str(names[index]) for index in range(len(names)))
