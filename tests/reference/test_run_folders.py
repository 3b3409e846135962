"""The folders that training runs leave, and the configs in them."""

import argparse
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import timm
import yaml
from safetensors.torch import save_file
from torch.nn import functional as F

from tests.reference.conftest import assert_matches, assert_network_matches, fine_tuned, outputs_of, saved
from tests.reference.tiny import FAMILIES, MEAN, randomise, run_timm
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint


def test_a_trainers_output_folder_gives_its_best_checkpoint_or_else_its_last(tiny, base, tuned, tmp_path, notes):
    for step, model in ((500, tuned), (1000, tiny("vit").model)):
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        shutil.copy(Path(base, "preprocessor_config.json"), tmp_path / f"checkpoint-{step}")
    assert_matches(load_checkpoint(tmp_path), tiny("vit").expected)
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text('{"best_model_checkpoint": "moved/checkpoint-500"}')
    for checkpoint in (load_checkpoint(tmp_path), load_checkpoint(base, weights=tmp_path)):
        assert_matches(checkpoint, outputs_of(tuned))
    assert "checkpoint-1000, the last" in notes[0] and "checkpoint-500, the best" in notes[1]


def test_configs_beside_the_weights_are_used_whatever_the_weights_are_called(base, tmp_path, notes):
    recipe = {"size": {"height": 32, "width": 32}, "image_mean": [0.1] * 3}
    source = FAMILIES["vit"](tmp_path, hidden_act="quick_gelu", recipe=recipe)
    renamed = (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
    for weights in (renamed, tmp_path):
        assert_matches(checkpoint := load_checkpoint(base, weights=weights), source.expected)
        assert checkpoint.preprocessing.mean == (0.1,) * 3
    assert "Took config.json and preprocessor_config.json" in notes[0]


def test_args_that_disagree_with_the_processor_stop_the_export_with_both_settings(base, tuned):
    weights = {"model": tuned.state_dict(), "args": {"mean": [0.1] * 3, "lr": 0.1}}
    with pytest.raises(BadInput, match="disagree") as error:
        fine_tuned(base, weights=weights)
    offered = [json.loads(text) for text in re.findall("'({.*})'", str(error.value))]
    assert [each["mean"] for each in offered] == [[0.1] * 3, list(MEAN)]
    assert fine_tuned(base, weights=weights, preprocessing=offered[0]).preprocessing.mean == (0.1,) * 3


def test_a_trainer_folder_brings_its_config_and_borrows_the_preprocessing(tiny, base, tmp_path):
    source = FAMILIES["vit"](tmp_path, hidden_act="quick_gelu", num_attention_heads=4)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(BadInput, match="never guessed"):
        load_checkpoint(tmp_path)
    checkpoint = load_checkpoint(base, weights=tmp_path)
    assert_matches(checkpoint, source.expected)
    assert checkpoint.preprocessing == load_checkpoint(base).preprocessing
    with pytest.raises(BadInput, match=r"of a vit model, but .* is a deit model"):
        load_checkpoint(**tiny("deit").load_args, weights=tmp_path)


def test_a_training_scripts_own_config_is_not_the_models(base, tuned, tmp_path):
    save_file(tuned.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "mine", "lr": 0.1}')
    assert_matches(fine_tuned(base, weights=tmp_path), outputs_of(tuned))


def test_a_timm_runs_folder_gives_its_model_and_preprocessing(tmp_path, notes):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = randomise(timm.create_model("vit_tiny_patch16_224", num_classes=3, **shape))
    args = {
        "model": "vit_tiny_patch16_224",
        "num_classes": 3,
        "model_kwargs": shape,
        "mean": [0.1] * 3,
        "crop_pct": 0.8,
    }
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(args))
    saved(tmp_path, {"state_dict": model.state_dict(), "args": argparse.Namespace(**args)}, "model_best.pth.tar")
    checkpoint = load_checkpoint(tmp_path)
    assert_matches(checkpoint, partial(run_timm, model))
    assert (checkpoint.preprocessing.mean, checkpoint.preprocessing.resize_to) == ((0.1,) * 3, (40, 40))
    assert any("model_best.pth.tar" in note for note in notes)


def test_a_sentence_transformers_folder(tiny, tmp_path):
    source = tiny("clip")
    shutil.copytree(source.load_args["model"], tmp_path / "0_CLIPModel")
    modules = [{"idx": 0, "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert_matches(load_checkpoint(tmp_path), source.expected)
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Normalize"}]))
    assert_network_matches(load_checkpoint(tmp_path), lambda pixels: F.normalize(source.run(pixels)["embedding"]))
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(BadInput, match="Dense module after the model"):
        load_checkpoint(tmp_path)
