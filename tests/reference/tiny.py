"""Tiny random models of every family, made and run by their source libraries.

`FAMILIES[name](folder)` saves one and returns a `Tiny`. All take 32x32 images and have two blocks and five classes,
unless their names say otherwise.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

SIZE, PATCH, WIDTH, DEPTH, HEADS, CLASSES = 32, 8, 32, 2, 2, 5
LABELS = ("cat", "dog", "tench, Tinca tinca", "crème brûlée", "rocket")
MEAN, STD = (0.48, 0.45, 0.4), (0.23, 0.26, 0.29)


@dataclass(frozen=True)
class Tiny:
    load_args: dict  # for load_checkpoint and export
    model: nn.Module  # the source library's own
    run: Callable[[Tensor], dict[str, Tensor]]  # the outputs, and each block's patch tokens as "block0" and so on
    preprocess: Callable[[Image.Image], Tensor]  # the source library's own, to float [3, height, width]

    @torch.no_grad()
    def expected(self, pixel_values, token_block=None):
        """Logits where there is a head, embedding and tokens."""
        outputs = self.run(pixel_values)
        if token_block is not None:
            outputs["tokens"] = outputs[f"block{token_block}"]
        return {name: outputs[name] for name in ("logits", "embedding", "tokens") if name in outputs}


@torch.no_grad()
def randomise(model, seed=0):
    """No parameter keeps a neutral value that would hide its loss, and the image outweighs the biases."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif name.endswith(("gamma", "gamma_1", "gamma_2", "lambda1")) or (
            parameter.ndim == 1 and name.endswith("weight")
        ):
            parameter.copy_(1 + 0.2 * noise)
        elif name.endswith("weight") and "position" not in name:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
        else:
            parameter.copy_(0.3 * noise)
    return model.eval()


def _transformers(folder, *, model, config, processor, recipe=None, prefix=1, **settings):
    import transformers

    transformers.utils.logging.disable_progress_bar()
    shape = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
    tower = shape | {"image_size": SIZE, "patch_size": PATCH}
    tower |= {} if model.startswith("Dinov2") else {"intermediate_size": 64}
    tower |= settings
    labels = {"id2label": dict(enumerate(LABELS))} if "Classification" in model else {}
    if config in ("CLIPConfig", "SiglipConfig"):
        text = shape | {"intermediate_size": 8, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        projection = {"projection_dim": 24} if config == "CLIPConfig" else {}
        tower = {"vision_config": tower, "text_config": text, **projection}
    source = randomise(getattr(transformers, model)(getattr(transformers, config)(**tower, **labels)))
    source.save_pretrained(folder)
    source.config.name_or_path = str(folder)
    recipe = {"image_mean": MEAN, "image_std": STD} | (recipe or {"size": {"height": SIZE, "width": SIZE}})
    images = getattr(transformers, f"{processor}ImageProcessor{'Pil' * (processor != 'DINOv3ViT')}")(**recipe)
    images.save_pretrained(folder)
    return Tiny(
        {"model": str(folder)},
        source,
        partial(run_transformers, source, prefix),
        lambda image: images(image, return_tensors="pt").pixel_values[0],
    )


def run_transformers(model, prefix, pixel_values):
    name = type(model).__name__
    trunks = ("vit", "deit", "dinov2", "dinov2_with_registers", "vision_model")
    trunk = next((getattr(model, attribute) for attribute in trunks if hasattr(model, attribute)), model)
    options = {} if name.startswith(("Dinov2", "DINOv3", "Aimv2")) else {"interpolate_pos_encoding": True}
    blocks = []
    layers = [layer for layer in trunk.modules() if type(layer).__name__.endswith("Layer")]
    hooks = [layer.register_forward_hook(lambda _, inputs, output: blocks.append(output)) for layer in layers]
    result = trunk(pixel_values=pixel_values, **options)
    for hook in hooks:
        hook.remove()
    last = result.last_hidden_state
    if name.startswith(("ViT", "DeiT")):
        embedding = last[:, 0]
    else:
        embedding = last.mean(1) if result.pooler_output is None else result.pooler_output
    outputs = {"embedding": getattr(model, "visual_projection", nn.Identity())(embedding), "tokens": last[:, prefix:]}
    if "Classification" in name:
        outputs["logits"] = model(pixel_values=pixel_values, **options).logits
    return outputs | {f"block{index}": block[:, prefix:] for index, block in enumerate(blocks)}


def _timm(folder, *, name, data=None, **settings):
    import timm

    arguments = _TIMM_SHAPE | {"num_classes": CLASSES} | settings
    data = {"input_size": (3, SIZE, SIZE), "crop_pct": 0.9, "crop_mode": "center"} | (data or {})
    source = randomise(timm.create_model(name, pretrained_cfg_overlay=data, **arguments))
    labels = {"label_names": list(LABELS)} if arguments["num_classes"] else {}
    folder.mkdir(parents=True, exist_ok=True)
    timm.models.save_for_hf(source, folder, model_config=labels, model_args=arguments, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source))
    return Tiny({"model": str(folder)}, source, partial(run_timm, source), transform)


def run_timm(model, pixel_values):
    features = model.forward_features(pixel_values)
    outputs = {
        "embedding": model.forward_head(features, pre_logits=True),
        "tokens": features[:, model.num_prefix_tokens :],
    }
    if model.num_classes:
        outputs["logits"] = model(pixel_values)
    blocks = model.forward_intermediates(pixel_values, output_fmt="NLC", intermediates_only=True)
    return outputs | {f"block{index}": block for index, block in enumerate(blocks)}


def _open_clip(folder, *, tower=None, preprocess=None, **settings):
    import open_clip

    shape = {"layers": DEPTH, "width": WIDTH, "head_width": WIDTH // HEADS, "patch_size": PATCH}
    text = {"width": 16, "heads": 2, "layers": 1, "context_length": 16}
    model = {"embed_dim": 24, "vision_cfg": {"image_size": SIZE} | (tower or shape), "text_cfg": text} | settings
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_cfg": model, "preprocess_cfg": {"mean": MEAN, "std": STD} | (preprocess or {})}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    source, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", load_weights=False)
    torch.save(randomise(source).state_dict(), folder / "open_clip_pytorch_model.bin")
    return Tiny({"model": str(folder)}, source, partial(run_open_clip, source), transform)


def run_open_clip(model, pixel_values):
    def blocks(normed):
        options = {"output_fmt": "NLC", "intermediates_only": True, "normalize_intermediates": normed}
        return model.visual.forward_intermediates(pixel_values, **options)["image_intermediates"]

    outputs = {"embedding": model.encode_image(pixel_values), "tokens": blocks(True)[-1]}
    return outputs | {f"block{index}": block for index, block in enumerate(blocks(False))}


def _torchvision(folder):
    import torchvision

    shape = {"image_size": SIZE, "patch_size": PATCH, "num_layers": DEPTH, "num_heads": HEADS}
    shape |= {"hidden_dim": WIDTH, "mlp_dim": 64}
    source = randomise(torchvision.models.VisionTransformer(**shape, num_classes=CLASSES))
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(source.state_dict(), folder / "vit.pth")
    lines = ['source = "vit_b_16"', f"class_names = {json.dumps(LABELS)}"]
    lines += ["[config]", *(f"{key} = {value}" for key, value in shape.items())]
    lines += ["[preprocessor]", f"crop_size = {SIZE}", "resize_size = 37"]
    (folder / "tiny.toml").write_text("\n".join(lines))
    transform = torchvision.models.ViT_B_16_Weights.DEFAULT.transforms(crop_size=SIZE, resize_size=37)
    load_args = {"model": str(folder / "tiny.toml"), "weights": folder / "vit.pth"}
    return Tiny(load_args, source, partial(run_torchvision, source), transform)


def run_torchvision(model, pixel_values):
    seen = []
    watched = [*model.encoder.layers, model.encoder]
    hooks = [module.register_forward_hook(lambda _, inputs, output: seen.append(output)) for module in watched]
    logits = model(pixel_values)
    for hook in hooks:
        hook.remove()
    outputs = {"logits": logits, "embedding": seen[-1][:, 0], "tokens": seen[-1][:, 1:]}
    return outputs | {f"block{index}": block[:, 1:] for index, block in enumerate(seen[:-1])}


_CROP = {"crop_size": {"height": SIZE, "width": SIZE}}
_SHORT_SIDE = _CROP | {"size": {"shortest_edge": 37}}

_vit = partial(_transformers, config="ViTConfig", processor="ViT")
_deit = partial(
    _transformers, config="DeiTConfig", processor="DeiT", prefix=2, recipe=_CROP | {"size": {"height": 37, "width": 37}}
)
_dinov2 = partial(_transformers, config="Dinov2Config", processor="Bit", recipe=_SHORT_SIDE)
_registers = partial(_dinov2, config="Dinov2WithRegistersConfig", num_register_tokens=3, prefix=4)
_clip = partial(_transformers, config="CLIPConfig", processor="CLIP", recipe=_CROP | {"size": {"shortest_edge": SIZE}})
_siglip = partial(_transformers, config="SiglipConfig", processor="Siglip", prefix=0)
_siglip_tower = partial(_siglip, model="SiglipVisionModel", config="SiglipVisionConfig")
_dinov3 = partial(_transformers, model="DINOv3ViTModel", config="DINOv3ViTConfig", processor="DINOv3ViT")
_aimv2 = partial(_clip, model="Aimv2VisionModel", config="Aimv2VisionConfig", prefix=0)
_TIMM_SHAPE = {"img_size": SIZE, "patch_size": PATCH, "embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS}

FAMILIES: dict[str, Callable[[Path], Tiny]] = {
    "vit": partial(_vit, model="ViTForImageClassification"),
    "vit-headless": partial(_vit, model="ViTModel", qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=1e-2),
    "deit": partial(_deit, model="DeiTForImageClassification"),
    "deit-distilled": partial(_deit, model="DeiTForImageClassificationWithTeacher"),
    "dinov2": partial(_dinov2, model="Dinov2Model", image_size=56),  # stored larger than its processor crops
    "dinov2-swiglu": partial(_dinov2, model="Dinov2Model", use_swiglu_ffn=True),
    "dinov2-classifier": partial(_dinov2, model="Dinov2ForImageClassification"),
    "dinov2-registers": partial(_registers, model="Dinov2WithRegistersForImageClassification", image_size=56),
    "clip": partial(_clip, model="CLIPModel"),
    "clip-tower": partial(_clip, model="CLIPVisionModel", config="CLIPVisionConfig", hidden_act="gelu"),
    "clip-projected-tower": partial(
        _clip, model="CLIPVisionModelWithProjection", config="CLIPVisionConfig", projection_dim=16
    ),
    "clip-classifier": partial(_clip, model="CLIPForImageClassification"),
    "siglip": partial(_siglip, model="SiglipModel"),
    "siglip-classifier": partial(_siglip, model="SiglipForImageClassification"),
    "siglip-unpooled": partial(_siglip_tower, vision_use_head=False),
    "siglip-rim": partial(_siglip_tower, image_size=36, recipe={"size": {"height": 36, "width": 36}}),
    "dinov3": partial(_dinov3, num_register_tokens=4, prefix=5),
    "dinov3-gated": partial(_dinov3, use_gated_mlp=True, hidden_act="silu", query_bias=False, value_bias=False),
    "aimv2": _aimv2,
    "timm": partial(_timm, name="vit_tiny_patch16_224"),
    "timm-average": partial(_timm, name="vit_tiny_patch16_224", global_pool="avg", data={"crop_mode": "squash"}),
    "timm-norm-then-average": partial(_timm, name="vit_medium_patch16_gap_256"),
    "timm-registers": partial(_timm, name="vit_wee_patch16_reg1_gap_256", mlp_ratio=2),
    "timm-distilled": partial(_timm, name="deit_tiny_distilled_patch16_224"),
    "timm-clip": partial(_timm, name="vit_base_patch16_clip_quickgelu_224"),
    "timm-siglip": partial(_timm, name="vit_base_patch32_siglip_256", num_classes=0),
    "timm-swiglu": partial(_timm, name="vit_giant_patch14_reg4_dinov2", num_classes=0, mlp_ratio=4),
    "timm-qk-norm": partial(_timm, name="vit_tiny_patch16_224", qk_norm=True, norm_layer="rmsnorm"),
    "timm-dinov3": partial(_timm, name="vit_small_plus_patch16_dinov3_qkvb", num_classes=0),
    "timm-eva02": partial(_timm, name="eva02_tiny_patch14_224"),
    "timm-eva02-clip": partial(_timm, name="eva02_base_patch16_clip_224"),
    "timm-perception": partial(_timm, name="vit_pe_core_base_patch16_224", mlp_ratio=3),
    "timm-perception-spatial": partial(_timm, name="vit_pe_spatial_tiny_patch16_512", num_classes=0),
    "timm-aimv2": partial(_timm, name="aimv2_large_patch14_224", num_classes=0),
    "open_clip": partial(_open_clip, quick_gelu=True),
    "open_clip-timm": partial(
        _open_clip,
        tower={"timm_model_name": "eva02_base_patch16_clip_224", "timm_pool": "token", "timm_proj": None}
        | {"timm_model_kwargs": _TIMM_SHAPE},
        preprocess={"resize_mode": "squash"},
        init_logit_bias=-10,
    ),
    "torchvision": _torchvision,
}
