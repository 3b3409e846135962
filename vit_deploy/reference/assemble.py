"""Filling the reference ViT from renamed tensors: strictly, and with no random initialisation."""

import hashlib
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vit_deploy import progress
from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.reference import lacks
from vit_deploy.reference.description import Description, Resampling
from vit_deploy.reference.unwrap import Tensors, fuse_if_complete, locate_part, some
from vit_deploy.reference.vit import ViT

MAX_TOKENS = 16_384
LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in Pillow's grey
_MAX_DEPTH = 256
_OTHER_CONFIG = "Name a `model` whose config fits the weights, or change its settings in a preset file."
_FRESH_DEVIATION = 0.02  # of a new head, in transformers and timm


class Assembled(NamedTuple):
    model: ViT
    weight_hash: str
    stored_size: tuple[int, int]  # that the stored positions are for


def assemble(description: Description, tensors: Tensors, size: tuple[int, int]) -> Assembled:
    """The model at `size`, which takes the tensors over."""
    state = tensors.values
    arch = _as_stored(description, state, size)
    _split_attention_pool(state)
    _fill_absent_parts(description, tensors)
    if not description.positions and "pos_embed" not in state:
        state["pos_embed"] = torch.zeros(1, description.prefix_positions + arch.patches, arch.width)
    if description.pools_without_query:
        state |= {"attn_pool.q.weight": torch.eye(arch.width), "attn_pool.q.bias": torch.zeros(arch.width)}
    for name, shape in (shapes := _expected_shapes(description, arch)).items():
        has_none = name.endswith(".bias") and name.removesuffix(".bias").endswith(description.no_bias)
        if has_none and state.setdefault(name, torch.zeros(shape)).any():
            raise BadInput(
                f"The weights hold {tensors.keys[name]}, and the config says that this layer has no bias.\n"
                f"Its library would leave it out. {_OTHER_CONFIG}"
            )
    _check_tensors(description, tensors, shapes)
    state = {name: state.pop(name).view(shape) for name, shape in shapes.items()}

    if arch.classes and _is_untrained(state):
        progress.note("The checkpoint's head is untrained, so it is left out: there are no logits.")
        state = {
            name: tensor for name, tensor in state.items() if not name.startswith(("head.", "head_dist.", "pooler."))
        }
        arch = replace(arch, classes=None)
    if "head_dist.weight" in state:  # the mean of two heads is one head on both tokens
        state["head.weight"] = torch.cat([state["head.weight"], state.pop("head_dist.weight")], dim=1) / 2
        state["head.bias"] = (state["head.bias"] + state.pop("head_dist.bias")) / 2
    if description.grey:
        state["patch_embed.weight"] = state["patch_embed.weight"] * torch.tensor(LUMA)[:, None, None]
    _join_prefix(description, state)
    weight_hash = _hash(state)

    resized = replace(arch, image_size=size)
    state["pos_embed"] = _resize_positions(state["pos_embed"], arch.grid, resized.grid, description.resampling)
    model = _empty(resized)
    model.load_state_dict(state, assign=True)
    return Assembled(model.eval().requires_grad_(False), weight_hash, arch.image_size)


def check_size(arch: Architecture, size: tuple[int, int]) -> None:
    patch = arch.patch_size
    # A few models were trained at a size that leaves a rim of pixels unread, such as SigLIP at 384 with patch 14.
    if size != arch.image_size and any(side < patch or side % patch for side in size):
        lower = [max(side // patch, 1) * patch for side in size]
        upper = [max(math.ceil(side / patch), 1) * patch for side in size]
        nearest = " or ".join(dict.fromkeys(f"{height}x{width}" for height, width in (lower, upper)))
        raise BadInput(f"The size {size[0]}x{size[1]} is not a multiple of the {patch}-pixel patch. Try {nearest}.")
    if not 0 < (patches := replace(arch, image_size=size).patches) <= MAX_TOKENS:
        raise BadInput(f"The size {size[0]}x{size[1]} makes {patches:,} patches; the limit is 1 to {MAX_TOKENS:,}.")


def _as_stored(description: Description, state: dict[str, Tensor], size: tuple[int, int]) -> Architecture:
    """The config's architecture, with what fine-tuning may have changed taken from the weights."""
    arch = description.architecture
    if arch.width % arch.heads:
        raise BadInput(f"The model's config has {arch.heads} heads, which do not divide its width of {arch.width}.")
    if arch.depth > _MAX_DEPTH:
        raise BadInput(f"The model's config has {arch.depth:,} blocks; the limit is {_MAX_DEPTH}.")

    def rows(name: str) -> int | None:
        if name in state and state[name].ndim:
            return len(state[name])
        return 1 if name in description.required else None  # any size serves to report it missing

    arch = replace(arch, classes=rows("head.weight"))
    if description.may_project and (not arch.classes or "projection.weight" in state):  # classifiers drop it
        arch = replace(arch, projection=rows("projection.weight"), projection_bias="projection.bias" in state)
    if arch.classes and "head.weight" in state and ("dist_token", 1) in description.prefix:
        arch = replace(arch, head_pools=("cls", "dist") if "head_dist.weight" in state else arch.head_pools)
    if "pos_embed" in state:
        patches = state["pos_embed"].numel() // arch.width - description.prefix_positions
        if patches != arch.patches and patches == replace(arch, image_size=size).patches:
            arch = replace(arch, image_size=size)  # fine-tuned at that size
    return arch


def _split_attention_pool(state: dict[str, Tensor]) -> None:
    for kind in ("weight", "bias"):
        if (fused := state.pop(f"attn_pool.qkv.{kind}", None)) is not None:
            query, rest = fused.tensor_split([len(fused) // 3])
            state[f"attn_pool.q.{kind}"], state[f"attn_pool.kv.{kind}"] = query.clone(), rest.clone()


def _fill_absent_parts(description: Description, tensors: Tensors) -> None:
    """Some models give Q and V a bias, and K none."""
    for name in list(tensors.values):
        if name.endswith(".bias") and name in tensors.values:
            for part in locate_part(name)[1]:
                if part not in tensors.values and part.removesuffix(".bias").endswith(description.no_bias):
                    tensors.values[part], tensors.keys[part] = (
                        torch.zeros_like(tensors.values[name]),
                        tensors.keys[name],
                    )
            fuse_if_complete(tensors, name)


def _empty(arch: Architecture) -> ViT:
    with torch.device("meta"):
        return ViT(arch)


def _expected_shapes(description: Description, arch: Architecture) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(tensor.shape) for name, tensor in _empty(arch).state_dict().items() if name != "prefix"}
    shapes |= {name: (1, count, arch.width) for name, count in description.prefix}
    shapes["pos_embed"] = (1, description.prefix_positions + arch.patches, arch.width)
    if description.grey:
        shapes["patch_embed.weight"] = (arch.width, 1, arch.patch_size, arch.patch_size)
    if arch.classes and arch.head_pools == ("cls", "dist"):
        shapes |= {"head.weight": (arch.classes, arch.width), "head_dist.weight": (arch.classes, arch.width)}
        shapes["head_dist.bias"] = (arch.classes,)
    return shapes


def _check_tensors(description: Description, tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> None:
    state = tensors.values
    unknown = [name for name in state if name not in shapes and locate_part(name)[0] not in shapes]
    unknown_keys = some(tensors.keys.get(name, name) for name in unknown)
    missing = [name for name in shapes if name not in state]
    cure = _cure(missing, unknown)
    if missing:
        names = some(_as_the_source_names(gap, description) for name in missing for gap in _absent_parts(name, state))
        also = f" They also hold tensors that the model has no place for: {unknown_keys}." if unknown else ""
        raise BadInput(f"The weights leave parameters unfilled: {names}.{also}\n{cure}")
    if unknown:
        raise BadInput(
            f"The weights hold tensors that the model has no place for: {unknown_keys}.\n"
            f"Leaving them out could change the answers. {cure}"
        )
    for name, shape in shapes.items():
        found = tuple(state[name].shape)
        if [side for side in found if side != 1] != [side for side in shape if side != 1]:
            if name == "pos_embed" and found[-1:] == shape[-1:]:
                cure = "If the weights were trained at another image size, give that size with `size`."
            raise BadInput(f"{tensors.keys.get(name, name)} has shape {found} where the model needs {shape}.\n{cure}")


def _cure(missing: list[str], unknown: list[str]) -> str:
    if lack := lacks.by_tensors(unknown):
        return f"They are of a model with {lack}. Unless another `model` has that, it is not supported."
    if any(name.startswith("pooler.") for name in missing):
        return "These weights have no pooler. Use another `head_input`."
    if unknown and not any(name.startswith(("blocks.", "norm", "patch_embed.", "attn_pool.")) for name in unknown):
        return "A head in `weights` must be one linear layer. For any other, give `model` your module, as module:name."
    if missing and all(name.startswith("head.") for name in missing):
        return "The config of `model` promises a head. Save the weights with theirs, or name a model that has none."
    return _OTHER_CONFIG


def _absent_parts(whole: str, state: dict[str, Tensor]) -> list[str]:
    for name in state:
        if locate_part(name)[0] == whole:
            return [part for part in locate_part(name)[1] if part not in state]
    return [whole]


def _as_the_source_names(name: str, description: Description) -> str:
    theirs = name.replace("head.", "classifier.", 1)
    return theirs if theirs != name and description.layout.rename(theirs) == name else name


def _is_untrained(state: dict[str, Tensor]) -> bool:
    """All zeros, or as freshly initialised on a trunk that has been trained."""
    weight = state["head.weight"]
    if not weight.any():
        return True
    trunk_trained = state["blocks.0.mlp.fc2.bias"].any()
    sampling_error = 0.01 + 4 / math.sqrt(2 * weight.numel())
    fresh = not state["head.bias"].any() and abs(weight.std() / _FRESH_DEVIATION - 1) < sampling_error
    return bool(trunk_trained and fresh)


def _join_prefix(description: Description, state: dict[str, Tensor]) -> None:
    positions, count = state["pos_embed"], description.prefix_positions
    state["prefix"] = torch.cat([positions[:, :0], *(state.pop(name) for name, _ in description.prefix)], dim=1)
    state["prefix"][:, :count] += positions[:, :count]
    state["pos_embed"] = positions[:, count:].clone()


def _resize_positions(positions: Tensor, old: tuple[int, int], new: tuple[int, int], how: Resampling) -> Tensor:
    if old == new:
        return positions
    planes = positions.unflatten(1, old).permute(0, 3, 1, 2)  # [1, width, rows, columns]
    planes = F.interpolate(planes, size=new, mode=how.mode, align_corners=how.align_corners, antialias=how.antialias)
    return planes.flatten(2).transpose(1, 2).contiguous()


def _hash(state: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(f"{name}{list(state[name].shape)}".encode())
        digest.update(state[name].numpy().reshape(-1).data)
    return digest.hexdigest()
