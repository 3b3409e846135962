"""The user's own model judges every export: whatever it computes is kept, and a fault of ours fails."""

import copy
import json
import random
import shutil
import sys

import pytest
import torch
import transformers
from PIL import Image

import vit_deploy
from tests.reference.conftest import assert_network_matches, in_our_network
from tests.reference.test_hub import manifest_of
from tests.reference.tiny import MEAN, STD, run_timm
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import steps
from vit_deploy.reference.loading import load_checkpoint, reload_checkpoint


def test_a_fault_in_our_network_fails_the_export_and_names_its_block(tiny, tmp_path, monkeypatch):
    def rewrite(job):
        network = usual(job)
        network.blocks[1].mlp.fc2.bias += 0.1 * torch.arange(32)
        return network

    usual = steps.rewrite
    monkeypatch.setattr(steps, "rewrite", rewrite)
    with pytest.raises(CheckFailed, match=r"first differs at blocks\.1"):
        vit_deploy.export(**tiny("vit").load_args, out=tmp_path / "vit", target="cpu", max_batch=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "depth"),
    [
        (lambda model: setattr(model.vit.layers[1].mlp, "activation_fn", torch.nn.ReLU()), 0),
        (lambda model: setattr(model.vit.layernorm, "eps", 0.1), 2),
        (lambda model: model.vit.embeddings.register_forward_hook(lambda _, __, x: 2 * x), 2),
        (lambda model: model.classifier.register_forward_pre_hook(lambda _, x: x[0].tanh()), 2),
    ],
)
def test_changed_layers_and_hooks_are_kept(tiny, change, depth):
    model = copy.deepcopy(tiny("vit").model)
    change(model)
    checkpoint = load_checkpoint(model)
    assert checkpoint.model.arch.depth == depth
    assert_network_matches(checkpoint, lambda pixels: {"logits": model(pixels).logits})


def test_a_loaded_model_and_the_random_numbers_are_left_as_they_were(tiny):
    model = copy.deepcopy(tiny("vit").model).half().train()
    model.classifier = torch.nn.Sequential(torch.nn.Dropout(), model.classifier).eval()
    before = torch.get_rng_state()
    assert "head" in load_checkpoint(model).source_check.compared
    assert (model.training, model.classifier.training, model.dtype) == (True, False, torch.float16)
    assert not model.vit.layers[0]._forward_hooks and torch.get_rng_state().equal(before)


def test_transformers_wrapper_around_timm(tiny, tmp_path):
    source, names = tiny("timm"), tuple("abcde")
    folder = shutil.copytree(source.load_args["model"], tmp_path / "timm")
    arguments = json.loads((folder / "config.json").read_text())["model_args"]
    del arguments["num_classes"]
    edit(folder / "config.json", {"model_args": arguments, "label_names": ABSENT})
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(
        folder, id2label=dict(enumerate(names)), problem_type="multi_label_classification"
    )
    wrapper.save_pretrained(tmp_path)
    expected = load_checkpoint(**source.load_args).preprocessing
    for checkpoint in (load_checkpoint(wrapper), load_checkpoint(tmp_path)):
        assert (checkpoint.preprocessing, checkpoint.labels) == (expected, names)
        assert checkpoint.source.outputs["logits"].kind == "multi-label"


def test_without_the_library_there_is_no_export(tiny, tmp_path, monkeypatch):
    options = tiny("vit").load_args
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(vit_deploy.MachineLacks, match=r"vit-deploy\[export"):
        vit_deploy.export(**options, out=tmp_path / "vit", target="cpu")
    assert not list(tmp_path.iterdir())


def test_no_kernel_that_a_config_names_is_fetched(tiny, tmp_path):
    folder = shutil.copytree(tiny("vit").load_args["model"], tmp_path / "model")
    edit(folder / "config.json", dict.fromkeys(("_attn_implementation", "attn_implementation"), "someone/kernel"))
    assert "blocks" in load_checkpoint(folder).source_check.compared


def test_the_processor_nested_in_processor_config_wins_as_in_transformers(tiny, tmp_path):
    folder = shutil.copytree(tiny("vit").load_args["model"], tmp_path / "model")
    nested = json.loads((folder / "preprocessor_config.json").read_text()) | {"image_mean": [0.1] * 3}
    for contents, mean in (({"image_processor": nested}, (0.1,) * 3), ({"processor_class": "CLIPProcessor"}, MEAN)):
        (folder / "processor_config.json").write_text(json.dumps(contents))
        assert load_checkpoint(folder).preprocessing.mean == mean


def edit(path, changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ABSENT}))


ABSENT = object()
SIZES = [32, 40, [32, 32], {"height": 32, "width": 32}, {"height": 40, "width": 36}, {"shortest_edge": 36}, ABSENT]
FLAGS = [True, False, None, ABSENT]
PROCESSOR_FIELDS = {
    "image_processor_type": [
        f"{kind}ImageProcessor{end}" for kind in ("ViT", "DeiT", "Bit", "CLIP", "Siglip") for end in ("", "Fast")
    ],
    "size": [*SIZES, {"shortest_edge": 36, "longest_edge": 40}, {"max_height": 40, "max_width": 40}],
    "crop_size": [32, [32, 32], {"height": 32, "width": 32}],
    "resample": [0, 1, 2, 3, 4, 5, ABSENT],
    "rescale_factor": [1 / 255, 1 / 127.5, 1 / 256, ABSENT],
    "image_mean": [0.4, list(MEAN), ABSENT],
    "image_std": [0.3, list(STD), ABSENT],
    "pad_size": [{"height": 40, "width": 40}],
    "data_format": ["channels_first", "channels_last"],
    **dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"), FLAGS),
    **dict.fromkeys(("default_to_square", "do_pad", "use_square_size"), FLAGS),
}
CONFIG_FIELDS = {
    "hidden_act": [
        "gelu",
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
        "gelu_python",
        "quick_gelu",
        "relu",
        "gelu_10",
        ABSENT,
    ],
    "layer_norm_eps": [1e-12, 1e-5, 1e-2, ABSENT],
    "num_attention_heads": [1, 4],
    "hidden_dropout_prob": [0.3],
    "drop_path_rate": [0.3],
    "layerscale_value": [0.1],
    "pooler_act": ["relu"],
    "problem_type": ["regression", "single_label_classification", "multi_label_classification", None],
    **dict.fromkeys(("return_dict", "output_hidden_states", "apply_layernorm", "is_causal", "qkv_bias"), FLAGS[:2]),
    "dtype": ["float16", "bfloat16"],
}
TIMM_FIELDS = {
    "crop_pct": [0.7, 0.875, 1.0, None, ABSENT],
    "crop_mode": ["center", "squash", "border", None, ABSENT],
    "interpolation": ["nearest", "bilinear", "bicubic", "lanczos", ABSENT],
    "mean": [[0.1, 0.2, 0.3], [0.4], ABSENT],
    "std": [[0.3, 0.2, 0.1], ABSENT],
    "test_crop_pct": [0.5],
    "fixed_input_size": FLAGS[:2],
}
TIMM_ARGUMENTS = {
    "global_pool": ["token", "avg", "max", "avgmax"],
    "act_layer": ["gelu", "gelu_tanh", "quick_gelu", "relu"],
    "num_heads": [1, 4],
    "fc_norm": [False],
    "pool_include_prefix": FLAGS[:2],
    "drop_path_rate": [0.3],
    "dynamic_img_size": FLAGS[:2],
}


def some_of(fields, chance):
    return {name: chance.choice(fields[name]) for name in chance.sample(sorted(fields), chance.randint(1, 3))}


def their_logits(folder, family, images):
    """Opened as a user would, apart from how the check opens it."""
    if family == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return run_timm(model, torch.stack([transform(image) for image in images]))["logits"]
    model = transformers.AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(images, return_tensors="pt")
    return model(pixels.pixel_values.float())[0]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("family", ["vit", "dinov2-classifier", "clip-classifier", "timm"])
def test_no_setting_gives_a_model_that_loads_and_differs_from_its_library(tiny, family, tmp_path):
    photos, compared = [Image.open(PHOTOS[index]).convert("RGB").crop((9, 3, 250, 180)) for index in (3, 5)], 0
    for seed in range(12):
        chance, folder = random.Random(f"{family}{seed}"), tmp_path / str(seed)
        shutil.copytree(tiny(family).load_args["model"], folder)
        config, processor = json.loads((folder / "config.json").read_text()), None
        if family == "timm":
            parts = {"pretrained_cfg": some_of(TIMM_FIELDS, chance), "model_args": some_of(TIMM_ARGUMENTS, chance)}
        else:
            parts = {"vision_config" if "vision_config" in config else "": some_of(CONFIG_FIELDS, chance)}
            edit(folder / "preprocessor_config.json", processor := some_of(PROCESSOR_FIELDS, chance))
        for part, changes in parts.items():
            changed = {key: value for key, value in (config.get(part, {}) | changes).items() if value is not ABSENT}
            edit(folder / "config.json", {part: changed} if part else changes)
        try:
            checkpoint = load_checkpoint(folder)
        except BadInput:
            continue
        try:
            expected = their_logits(folder, family, photos)
        except Exception:  # the library cannot run it, so there is nothing to differ from
            continue
        assert checkpoint.source_check.compared, (seed, checkpoint.source_check)
        actual = torch.from_numpy(in_our_network(checkpoint, read_batch(photos, checkpoint.preprocessing))["logits"])
        assert torch.allclose(actual, expected, atol=2e-4, rtol=1e-4), (parts, processor)
        compared += 1
    assert compared >= 3


def test_a_model_that_differs_when_it_is_traced_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("dinov2-classifier").load_args["model"], tmp_path / "causal")
    edit(folder / "config.json", {"is_causal": True})
    with pytest.raises(BadInput, match="when it is traced"):
        load_checkpoint(folder)


def test_a_preset_files_changes_to_the_preprocessing_are_remembered(tiny, tmp_path):
    preset = tmp_path / "mine.toml"
    preset.write_text(f"source = '{tiny('vit').load_args['model']}'\n[preprocessor]\nimage_mean = 0.1")
    manifest = manifest_of(load_checkpoint(preset))
    preset.unlink()
    assert reload_checkpoint(manifest).preprocessing.mean == (0.1,) * 3
