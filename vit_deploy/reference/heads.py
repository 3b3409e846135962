"""A head that the user trained: finding it among the tensors, and settling what it reads, which they cannot say."""

import re
from dataclasses import replace

from vit_deploy import progress
from vit_deploy.artefact.spec import HEAD_INPUTS, Pool
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Description, Layout, unsupported
from vit_deploy.reference.unwrap import Chosen, Tensors, is_averaged, some
from vit_deploy.reference.weights import Stored

_OF_THE_MODEL = re.compile(
    r"(patch_(embed|norm)|blocks|norm(_pre|_before_pooling)?|fc_norm|attn_pool|projection|pooler|head_dist)\.|.*pre_logits\."
    r"|(head\.weight|head\.bias|pos_embed)$"
)
FOR_TRAINING = re.compile(r"(?<![a-z])(loss|criterion|metrics?)(?![a-z])", re.IGNORECASE)
_MEANINGS: dict[Pool, str] = {
    "cls": "the class token",
    "raw_cls": "the class token",
    "dist": "the distillation token",
    "cls_dist_mean": "the mean of the class and distillation tokens",
    "attention": "the attention pooling",
    "pooler": "the pooler",
}


def split_own_head(chosen: Chosen, description: Description, *, wanted: bool = True) -> tuple[Stored, Stored]:
    """The model's tensors, and those of the one linear layer beside them, whatever it is called, if there is one."""
    layout, model = description.layout, dict(chosen.inside)
    names = {key: layout.rename(key) for key in model}
    loose = {key: model[key] for key, name in names.items() if name and not _OF_THE_MODEL.match(name)}
    layers = _layers(loose | chosen.beside)
    if len(layers) > 1 and chosen.averaged:
        layers = {name: parts for name, parts in layers.items() if is_averaged(name)} or layers
    head: Stored = {}
    if wanted and "head.weight" not in names.values() and len(layers) == 1:
        (parts,) = layers.values()
        head = parts if _fits(parts, model, description) else {}
    for_training = [key for key in loose if FOR_TRAINING.search(key)]
    if left_out := [key for key in (*chosen.beside, *for_training) if key not in head]:
        why = " They are not one linear layer on its output, so there are no logits."
        headless = layers and wanted and not head and "head.weight" not in names.values()
        progress.note(f"Left out tensors that are no part of the model: {some(left_out)}.{why if headless else ''}")
    return {key: read for key, read in model.items() if key not in head and key not in for_training}, head


def _layers(stored: Stored) -> dict[str, Stored]:
    layers: dict[str, Stored] = {}
    for key, read in stored.items():
        layer, _, part = key.rpartition(".")
        if part in ("weight", "bias") and not FOR_TRAINING.search(key):
            layers.setdefault(layer, {})[key] = read
    return layers


def _fits(parts: Stored, model: Stored, description: Description) -> bool:
    weight = next((read() for key, read in parts.items() if key.endswith("weight")), None)
    projections = [len(read()) for key, read in model.items() if description.layout.rename(key) == "projection.weight"]
    width = description.architecture.width
    return weight is not None and weight.ndim == 2 and weight.shape[1] in (width, 2 * width, *projections)


def has_pooler(stored: Stored, layout: Layout) -> bool:
    return any(key.removeprefix(layout.trunk).startswith("pooler.") for key in stored)


def with_pooler(description: Description, head_input: str | None) -> Description:
    """ViT's and DeiT's pooler is a layer of its own, which is read only for a head that needs it."""
    if head_input != "pooler" or description.pooler is None:
        return description
    if description.pooler != "tanh":
        raise unsupported(f"A pooler with pooler_act = {description.pooler}")
    layout = description.layout
    renames = ((r"^pooler\.dense\.", "pooler."), *layout.renames)
    return replace(description, layout=replace(layout, renames=renames, unused=rf"^(?!pooler\.).*?({layout.unused})"))


def settle_head(
    description: Description, tensors: Tensors, head_input: str | None, *, defined: bool, own: bool
) -> Description:
    """`defined`: the config that was saved with the weights says what the head reads. `own`: no library names it so."""
    arch, state = description.architecture, tensors.values
    weight = state.get("head.weight")
    if weight is None or weight.ndim != 2:
        if head_input:
            raise BadInput("`head_input` says what a head reads, and these weights hold no linear head. Leave it out.")
        return description
    if "head_dist.weight" in state or defined:
        if head_input and _pools(description, head_input) != arch.head_pools:
            raise BadInput(
                f"This model's own class has its head read {_meaning(arch.head_pools)}, not {head_input}.\n"
                "Leave `head_input` out: it is for a head of your own, in `weights`."
            )
        return description
    pools: tuple[Pool, ...]
    inputs, projection = weight.shape[1], state.get("projection.weight")
    if projection is not None and inputs == len(projection) != arch.width and head_input in (None, "pooler"):
        state["head.weight"] = (weight.double() @ projection.double()).float()
        pools, meaning = (arch.pool,), "the projected embedding, not normalised"
    else:
        pools = _pools(description, head_input) if head_input else _usual_pools(description, inputs, own)
        meaning = _meaning(pools)
        if head_input and inputs != (given := len(pools) * arch.width):
            fitting = "cls+mean" if inputs == 2 * arch.width else "cls, mean or pooler"
            raise BadInput(
                f"{tensors.keys['head.weight']} takes {inputs} values, and {head_input} gives {given}.\n"
                f"Use `head_input='{fitting}'`."
            )
    if not head_input and weight.any():
        progress.note(
            f"Weights do not record what a head reads. Assuming that {tensors.keys['head.weight']} reads {meaning}, "
            f"with no activation between. If not, pass `head_input`: {', '.join(HEAD_INPUTS)}. "
            "With `labels`, a wrong guess shows as lost accuracy."
        )
    return replace(description, architecture=replace(arch, head_pools=pools))


def _usual_pools(description: Description, inputs: int, own: bool) -> tuple[Pool, ...]:
    arch = description.architecture
    beside_the_family = own and arch.head_pools != (arch.pool,)
    if not beside_the_family and (inputs == len(arch.head_pools) * arch.width or "dist" in arch.head_pools):
        return arch.head_pools
    return _pools(description, "cls+mean") if inputs == 2 * arch.width and arch.class_token else (arch.pool,)


def _pools(description: Description, head_input: str) -> tuple[Pool, ...]:
    """cls and mean are of the last tokens as the library returns them: CLIP's have not passed the final norm."""
    arch = description.architecture
    if head_input == "pooler":
        return ("pooler" if description.pooler else arch.pool,)
    if "cls" in head_input and not arch.class_token:
        raise BadInput(f"This model has no class token for `head_input='{head_input}'`. Use mean or pooler.")
    parts: dict[str, Pool] = (
        {"cls": "cls", "mean": "mean"} if arch.norm_tokens else {"cls": "raw_cls", "mean": "raw_mean"}
    )
    return tuple(parts[name] for name in head_input.split("+"))


def _meaning(pools: tuple[Pool, ...]) -> str:
    return " and ".join(_MEANINGS.get(pool, "the mean of the patches") for pool in pools)
