"""torchvision's ViTs. Their state dicts come with no config, so the model's name stands for one."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision import models

from vit_deploy.errors import BadInput
from vit_deploy.sources.source import LibraryModel, Size, resize_positions, sharing_weights
from vit_deploy.sources.transforms.settings import check_size, pair
from vit_deploy.sources.transforms.transform import Transform
from vit_deploy.sources.weights import adapters
from vit_deploy.sources.weights.saved import NOTHING, SavedModel
from vit_deploy.sources.weights.state_dicts import State, fill


class Torchvision(LibraryModel):
    library, family = f"torchvision {torchvision.__version__}", "torchvision"
    class_token_heads = ("heads.head.weight", "heads.weight")

    def __init__(self, model: Any, transform: Any = None, choices: str = "") -> None:
        super().__init__(model)
        self._cure = "Pass `preprocessing` the transform that you validate with"
        self._cure += f", or give `model` the weights whose transform you used: {choices}." if choices else "."
        self.stored_size, self.patch_size, self._transform = pair(model.image_size), model.patch_size, transform

    @staticmethod
    def run(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        heard: dict[str, Tensor] = {}
        with (
            model.encoder.register_forward_hook(lambda _, __, tokens: heard.update(tokens=tokens)),
            model.heads.register_forward_pre_hook(lambda _, inputs: heard.update(embedding=inputs[0])),
        ):
            if pixel_values.shape[2] == pixel_values.shape[3]:
                logits = model(pixel_values)
            else:  # its own forward takes only squares
                patches = model.conv_proj(pixel_values).flatten(2).mT
                tokens = torch.cat([model.class_token.expand(patches.shape[0], -1, -1), patches], dim=1)
                logits = model.heads(model.encoder(tokens)[:, 0])
        outputs = {"embedding": heard["embedding"], "tokens": heard["tokens"][:, 1:], "_prefix": heard["tokens"][:, :1]}
        return ({"logits": logits} if list(model.heads.parameters()) else {}) | outputs

    def transform(self, size: Size | None) -> Transform:
        if self._transform is None:
            raise BadInput(f"A torchvision model records no preprocessing, and that is never guessed.\n{self._cure}")
        return self.library_transform(self._transform)

    def resized(self, size: Size) -> nn.Module:
        """Resizes positions as torchvision's `interpolate_embeddings` does, which knows only squares."""
        if size == self.stored_size:
            return self.module
        model = sharing_weights(self.module)
        table = resize_positions(model.encoder.pos_embedding, pair(model.image_size), size, model.patch_size, True)
        model.encoder.pos_embedding, model.image_size = nn.Parameter(table), size[0]
        return model


def open_loaded(model: Any, saved: SavedModel) -> Torchvision:
    return Torchvision(model)


def open_saved(saved: SavedModel) -> tuple[Torchvision, State]:
    kind, _, tag = str(saved.name).partition(".")
    published = {each.name: each for each in models.get_model_weights(kind)}
    choices = ", ".join(f"{kind}.{each}" for each in published)
    if tag and tag not in published:
        raise BadInput(f"torchvision has no weights called {saved.name}.\nChoose from: {choices}.")
    weights, changes = published[tag] if tag else models.get_model_weights(kind).DEFAULT, saved.preprocessor_changes
    is_known = tag or changes or len(published) == 1 or saved.is_settled
    if "interpolation" in changes:
        changes = changes | {"interpolation": torchvision.transforms.InterpolationMode(changes["interpolation"])}
    with torch.device("meta"):
        named = models.get_model(kind)
        shape = {"num_layers": len(named.encoder.layers), "num_heads": named.encoder.layers[0].num_heads}
        shape |= {key: getattr(named, key) for key in ("patch_size", "hidden_dim", "mlp_dim")}
        model = models.VisionTransformer(**shape | {"image_size": weights.meta["min_size"][0]} | saved.config)
    return load(Torchvision(model, weights.transforms(**changes) if is_known else None, choices), saved)


def load(opened: Torchvision, saved: SavedModel) -> tuple[Torchvision, State]:
    """Fills all but the head, which fine-tuners replace in many ways, and which is found among what is left."""
    model, size = opened.module, saved.size
    check_size(size, opened.patch_size, opened.stored_size)
    state, adapter = saved.read(saved.contents(), "conv_proj.weight")
    tensors = {k.replace(".linear_1.", ".0.").replace(".linear_2.", ".3."): v for k, v in state.tensors.items()}
    table = tensors.get("encoder.pos_embedding", model.encoder.pos_embedding)
    if size and table.shape[1] - 1 == size[0] * size[1] // model.patch_size**2 != model.seq_length - 1:
        model.encoder.pos_embedding, model.image_size, opened.stored_size = nn.Parameter(table), size[0], size
    model.heads, opened.promises_head, state.tensors = nn.Identity(), False, tensors
    fill(model, tensors)
    opened.module = adapters.merged(model, adapter, NOTHING)
    return opened, state
