"""Checkpoints as their makers release them. timm's own converters say what each means."""

import copy
import json
import re
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from tests.reference.conftest import assert_matches, assert_network_matches, run
from tests.reference.tiny import FAMILIES, SIZE, WIDTH, randomise, run_timm, run_transformers
from vit_deploy.errors import BadInput
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise


def renamed(state, *rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value.clone() for key, value in state.items()}
    return state


def as_timm_reads(source, original, module):
    model = copy.deepcopy(source.model)
    model.load_state_dict(module.checkpoint_filter_fn(dict(original), model))
    return partial(run_timm, model)


def test_the_original_dinov2_with_registers(tiny, tmp_path):
    source = tiny("timm-swiglu")
    original = renamed(source.model.state_dict(), ("reg_token", "register_tokens"), ("fc1", "w12"), ("fc2", "w3"))
    original["pos_embed"] = torch.cat([torch.randn(1, 1, WIDTH), original["pos_embed"]], dim=1)
    original["mask_token"] = torch.zeros(1, WIDTH)
    expected = as_timm_reads(source, original, timm.models.vision_transformer)
    checkpoint = load_checkpoint(**source.load_args, weights=original)
    assert_matches(checkpoint, expected)
    assert "blocks" in checkpoint.source_check.compared

    settings = {"num_register_tokens": 4, "use_swiglu_ffn": True, "mlp_ratio": 3, "image_size": SIZE}
    theirs = FAMILIES["dinov2-registers"](tmp_path, model="Dinov2WithRegistersModel", **settings)
    assert_matches(load_checkpoint(**theirs.load_args, weights=original), expected)


@pytest.fixture
def dinov3(tiny):
    rules = (
        ("reg_token", "storage_tokens"),
        (r"gamma_(\d)", r"ls\1.gamma"),
        ("fc1_g", "w1"),
        ("fc1_x", "w2"),
        ("fc2", "w3"),
    )
    original = renamed(tiny("timm-dinov3").model.state_dict(), *rules)
    for block in ("blocks.0.attn.", "blocks.1.attn."):
        parts = original.pop(f"{block}q_bias"), torch.ones(WIDTH), original.pop(f"{block}v_bias")
        original[f"{block}qkv.bias"] = torch.cat(parts)
        original[f"{block}qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(WIDTH)
    periods = (100 ** (torch.arange(4) / 4)).bfloat16()
    return original | {"mask_token": torch.zeros(1, WIDTH), "rope_embed.periods": periods}


def test_the_original_dinov3(tiny, dinov3, tmp_path):
    source = tiny("timm-dinov3")
    expected = as_timm_reads(source, dinov3, timm.models.eva)
    checkpoint = load_checkpoint(**source.load_args, weights=dinov3)
    assert_matches(checkpoint, expected)
    assert "blocks" in checkpoint.source_check.compared

    gated = {"use_gated_mlp": True, "hidden_act": "silu", "intermediate_size": 4 * WIDTH}
    in_transformers = load_checkpoint(**FAMILIES["dinov3"](tmp_path, **gated).load_args, weights=dinov3)
    pixel_values = torch.randn(2, 3, SIZE, SIZE)
    torch.testing.assert_close(run(in_transformers, pixel_values)["tokens"], run(checkpoint, pixel_values)["tokens"])
    with pytest.raises(BadInput, match="periods other than those of base 100"):
        load_checkpoint(**source.load_args, weights=dinov3 | {"rope_embed.periods": torch.ones(4)})


def test_mae_with_its_decoder(tmp_path):
    source = FAMILIES["timm"](tmp_path, num_classes=0)
    decoder = {"mask_token": torch.ones(1, 1, 8), "decoder_pos_embed": torch.ones(1, 17, 8)}
    decoder |= {"decoder_embed.weight": torch.ones(8, WIDTH), "decoder_blocks.0.norm1.weight": torch.ones(8)}
    checkpoint = load_checkpoint(**source.load_args, weights={"model": source.model.state_dict() | decoder})
    assert_matches(checkpoint, source.expected)
    assert "blocks" in checkpoint.source_check.compared


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.visual], ids=["whole", "tower"])
def test_an_open_clip_state_dict(tiny, part):
    source = tiny("open_clip")
    state = {"epoch": 2, "state_dict": part(source.model).state_dict(prefix="module.")}
    assert_matches(load_checkpoint(**source.load_args, weights=state), source.expected)


def test_open_clip_weights_do_not_say_their_activation_so_it_asks(tiny, tmp_path):
    source = tiny("open_clip")
    with pytest.raises(
        BadInput, match=r"(?s)GELU or QuickGELU.*With QuickGELU: openai.*With GELU: .*laion2b_s34b_b79k"
    ):
        load_checkpoint("ViT-B-32", weights=source.model.state_dict())
    shape = json.loads((tmp_path / source.load_args["model"] / "open_clip_config.json").read_text())["model_cfg"]
    lines = [f"{key} = {value}" for key, value in shape["vision_cfg"].items()]
    for tag, activation in (("openai", "quick_gelu"), ("laion2b_s34b_b79k", "gelu")):
        start = [f'source = "ViT-B-32.{tag}"', "[config.model_cfg]", "embed_dim = 24", "[config.model_cfg.vision_cfg]"]
        (tmp_path / "small.toml").write_text("\n".join(start + lines))
        checkpoint = load_checkpoint(tmp_path / "small.toml", weights=source.model.state_dict())
        assert checkpoint.model.arch.activation == activation and "pooling" in checkpoint.source_check.compared


@pytest.mark.parametrize("setting", [{"attentional_pool": True, "attn_pooler_heads": 2}, {"pool_type": "avg"}])
def test_unusual_open_clip_towers(setting, tmp_path):
    source = FAMILIES["open_clip"](
        tmp_path, tower={"layers": 2, "width": 32, "head_width": 16, "patch_size": 8} | setting
    )
    assert_network_matches(load_checkpoint(tmp_path), lambda pixels: {"embedding": source.model.encode_image(pixels)})


def test_the_tower_inside_llava_is_read_from_its_own_shards(tiny, tmp_path, notes):
    tower = tiny("clip-tower")
    text = {
        "model_type": "llama",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "vocab_size": 4000,
    }
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlavaConfig(vision_config=tower.model.config.to_dict(), text_config=text, image_token_id=3)
    llava = randomise(transformers.LlavaForConditionalGeneration(config))
    llava.save_pretrained(tmp_path, max_shard_size="200KB")
    transformers.AutoImageProcessor.from_pretrained(tower.load_args["model"]).save_pretrained(tmp_path)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unread = set(shards.values()) - {shard for key, shard in shards.items() if "vision_tower" in key}
    for shard in unread:
        (tmp_path / shard).unlink()
    checkpoint = load_checkpoint(tmp_path)
    assert_matches(checkpoint, partial(run_transformers, llava.model.vision_tower, 1))
    assert unread and "blocks" in checkpoint.source_check.compared and any("--projector" in note for note in notes)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("timm", {"in_chans": 1, "data": {"input_size": (1, SIZE, SIZE), "mean": (0.4,), "std": (0.2,)}}),
        ("vit", {"num_channels": 1, "recipe": {"size": SIZE, "image_mean": [0.4], "image_std": [0.2]}}),
    ],
)
def test_one_channel_models(family, settings, tmp_path):
    source = FAMILIES[family](tmp_path, **settings)
    checkpoint = load_checkpoint(**source.load_args)
    assert {"pixels", "head"} <= set(checkpoint.source_check.compared)
    grey = Image.open(PHOTOS[0]).convert("L")
    expected = source.expected(source.preprocess(grey)[None])["logits"]
    for image, tolerance in ((grey, 1e-4), (PHOTOS[0], 0.02)):  # in colour, only the order of rounding differs
        actual = run(
            checkpoint, normalise(torch.tensor(read_batch([image], checkpoint.preprocessing)), checkpoint.preprocessing)
        )["logits"]
        np.testing.assert_allclose(actual, expected, atol=tolerance)
