"""Adapters that PEFT saved, against PEFT's own unmerged forward pass."""

import copy
import json
import re
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.reference.conftest import assert_matches, fine_tuned
from tests.reference.tiny import run_timm, run_transformers
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint


@torch.no_grad()
def adapt(model, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return adapted


def outputs_of(adapted):
    return partial(run_transformers, adapted.get_base_model(), 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "modules_to_save": ["classifier"]},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.attention.q_proj": 20}},
        {"use_dora": True, "target_modules": ["k_proj", "fc2", "projection"]},
        {"modules_to_save": ["classifier"], "bias": "all"},
        {"bias": "lora_only", "lora_dropout": 0.1},
        {"lora_bias": True},
        {"layers_to_transform": [1], "exclude_modules": ["v_proj"], "init_lora_weights": "gaussian"},
        {"init_lora_weights": False, "modules_to_save": ["layernorm", "layernorm_after"]},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
@pytest.mark.slow(after=2)
def test_an_adapter_is_merged_however_it_is_given(tiny, tmp_path, notes, options):
    source = tiny("vit")
    base, adapted = source.load_args["model"], adapt(source.model, **options)
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(tmp_path)
    torch.save({"state_dict": adapted.state_dict()}, tmp_path / "whole.ckpt")
    for weights in (tmp_path / "adapter_model.safetensors", tmp_path / "whole.ckpt"):
        names = "model" if weights.suffix == ".ckpt" or options.get("modules_to_save") else None
        assert_matches(load_checkpoint(base, weights=weights, class_names=names), outputs_of(adapted))
        assert any("Merged a LoRA adapter" in note for note in notes)
        notes.clear()
    assert_matches(checkpoint := load_checkpoint(tmp_path), outputs_of(adapted))
    assert "head" in checkpoint.source_check.compared

    before = copy.deepcopy(adapted.state_dict())
    assert_matches(load_checkpoint(adapted), outputs_of(adapted))
    torch.testing.assert_close(adapted.state_dict(), before, atol=0, rtol=0)


def test_an_adapter_brings_a_head_to_a_headless_model(tiny, tmp_path):
    base = tiny("vit-headless").load_args["model"]
    model = transformers.ViTForImageClassification.from_pretrained(base, num_labels=3)
    adapted = adapt(model, modules_to_save=["classifier"])
    adapted.save_pretrained(tmp_path)
    assert_matches(load_checkpoint(tmp_path, class_names=["a", "b", "c"]), outputs_of(adapted))


def test_an_adapter_on_half_of_a_fused_layer(tiny, tmp_path):
    source = tiny("dinov2-swiglu")
    adapted = adapt(source.model, target_modules=["up_proj"])
    adapted.save_pretrained(tmp_path)
    assert_matches(load_checkpoint(**source.load_args, weights=tmp_path), outputs_of(adapted))


def test_an_adapter_on_both_towers_of_clip(tiny, tmp_path):
    source = tiny("clip")
    adapted = adapt(source.model, target_modules=["q_proj", "visual_projection"])
    adapted.save_pretrained(tmp_path)
    assert_matches(load_checkpoint(**source.load_args, weights=tmp_path), outputs_of(adapted))


def test_an_adapter_on_timm(tiny, tmp_path):
    source = tiny("timm")
    adapted = adapt(source.model, target_modules=["qkv"], modules_to_save=["head"])
    adapted.save_pretrained(tmp_path)
    for checkpoint in (fine_tuned(**source.load_args, weights=tmp_path), load_checkpoint(adapted)):
        assert_matches(checkpoint, partial(run_timm, adapted.get_base_model()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "LOHA"}, "adapter"),
        ({"base_model_name_or_path": "/gone"}, "does not lead to its base model"),
    ],
)
def test_other_adapters_are_refused(tiny, tmp_path, change, message):
    adapt(tiny("vit").model).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(BadInput, match=message):
        load_checkpoint(tmp_path)


def test_an_adapter_needs_its_config_and_a_model_that_it_fits(tiny, tmp_path):
    adapt(tiny("dinov2-swiglu").model, target_modules=["down_proj"]).save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"does not fit|cannot merge"):
        load_checkpoint(**tiny("dinov2").load_args, weights=tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(BadInput, match=r"no adapter_config\.json beside them"):
        load_checkpoint(**tiny("dinov2-swiglu").load_args, weights=tmp_path)


def test_a_model_beside_an_adapter_needs_a_choice(tiny, tmp_path):
    source = tiny("vit")
    folder, adapted = shutil.copytree(source.load_args["model"], tmp_path / "run"), adapt(source.model)
    adapted.save_pretrained(folder)
    for model, weights in ((folder, None), (source.load_args["model"], folder)):
        with pytest.raises(BadInput, match="a whole model and a LoRA adapter"):
            load_checkpoint(model, weights=weights)
    assert_matches(load_checkpoint(folder, weights=folder / "adapter_model.safetensors"), outputs_of(adapted))
    assert_matches(load_checkpoint(folder, weights=folder / "model.safetensors"), source.run)


def test_an_adapter_that_was_saved_under_the_names_of_transformers_4(tiny, tmp_path):
    source, adapted = tiny("vit"), adapt(tiny("vit").model)
    adapted.save_pretrained(tmp_path)
    file, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    names = {"layers": "encoder.layer", "q_proj": "attention.query", "v_proj": "attention.value"}
    save_file({re.sub("|".join(names), lambda m: names[m[0]], key): v for key, v in load_file(file).items()}, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["query", "value"]}))
    assert_matches(load_checkpoint(**source.load_args, weights=tmp_path), outputs_of(adapted))
