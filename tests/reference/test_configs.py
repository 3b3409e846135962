"""Presets, the models command, and configs: odd ones that must work and foreign ones that must not."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import timm
import torch
import transformers

from tests.reference.conftest import assert_matches, assert_network_matches
from tests.reference.test_families import assert_preprocesses_like
from tests.reference.tiny import FAMILIES
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.presets import built_in_presets, read_preset


@pytest.fixture
def edited(tiny, tmp_path):
    def edit(family, name, changes, without=()):
        folder = shutil.copytree(tiny(family).load_args["model"], tmp_path / family)
        config = {key: value for key, value in json.loads((folder / name).read_text()).items() if key not in without}
        for key, value in changes.items():
            config[key] = config[key] | value if key in ("model_args", "vision_config", "pretrained_cfg") else value
        (folder / name).write_text(json.dumps(config))
        return folder

    return edit


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    )


def test_models_lists_the_presets_without_pytorch(tmp_path):
    (tmp_path / "own.toml").write_text('source = "me/[red]mine"\nsize = [224, 336]')
    code = "import sys; sys.modules['torch'] = None; from vit_deploy.cli import main; main()"
    listed = {row["name"]: row for row in json.loads(python(code, "models", "--json").stdout)["models"]}
    assert listed.keys() == {"b16", "l14", "h14", "dinov2-s14", "siglip-b16", "clip-b32", "clip-l14"}
    assert listed["b16"]["source"] == "google/vit-base-patch16-224"
    assert all(all(row.values()) for row in listed.values())
    assert python(code, "models", tmp_path / "own.toml").stdout.split()[-2:] == ["224x336", "me/[red]mine"]


@pytest.mark.parametrize(
    ("preset", "tower", "projection"),
    [
        ("clip-b32", {}, 512),
        (
            "clip-l14",
            {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 14},
            768,
        ),
    ],
)
def test_the_listed_size_of_clip(preset, tower, projection):
    config = transformers.CLIPVisionConfig(**tower, num_attention_heads=16, projection_dim=projection)
    with torch.device("meta"):
        count = transformers.CLIPVisionModelWithProjection(config).num_parameters()
    assert read_preset(built_in_presets()[preset]).parameters == pytest.approx(count, rel=0.005)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("b61", "Use a preset .*b16.*siglip-b16"),
        ("B16", "Did you mean b16"),
        ("", "no preset or folder"),
        ("./gone/model", "no preset or folder"),
        ("gone.toml", "no preset file"),
        ("vit_base_patch16_224.mae", r"write timm/vit_base_patch16_224\.mae"),
        ("vit_b_16", "`weights`"),
        ("vit_b_16.V9", "Choose from: vit_b_16.IMAGENET1K_V1"),
        ("weights.pth", "this file as `weights`"),
        (".", r"no config\.json"),
        (42, "must be a name"),
        (torch.nn.Linear(1, 1), "Linear does not say how images are prepared"),
    ],
)
def test_unknown_models(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # none of these may be tried on the Hub
    (tmp_path / "weights.pth").touch()
    with pytest.raises(BadInput, match=message):
        load_checkpoint(name)


def test_a_preset_file_saved_on_windows(tiny, tmp_path):
    source = tiny("vit")
    torch.save(source.model.state_dict(), tmp_path / "own.pt")
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\ne\n")
    lines = [f"source = '{os.path.relpath(source.load_args['model'], tmp_path)}'", "", "weights = 'own.pt'"]
    lines += ["class_names = 'names.txt'", "size = [24, 40]", "[preprocessor]", "image_mean = [0.1, 0.2, 0.3]"]
    (tmp_path / "own.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    checkpoint = load_checkpoint(tmp_path / "own.toml")
    assert_matches(checkpoint, source.expected)
    assert checkpoint.labels == tuple("abcde")
    assert (checkpoint.preprocessing.size, checkpoint.preprocessing.mean) == ((24, 40), (0.1, 0.2, 0.3))
    assert checkpoint.origin.weights_file == str(tmp_path / "own.pt")
    overridden = load_checkpoint(tmp_path / "own.toml", size=(16, 16), class_names=list("vwxyz"))
    assert (overridden.preprocessing.size, overridden.labels) == ((16, 16), tuple("vwxyz"))


def test_a_preset_file_states_how_a_timm_model_was_changed(tiny, tmp_path):
    base, tuned = tiny("timm").load_args["model"], tiny("timm-average")
    torch.save(tuned.model.state_dict(), tmp_path / "own.pt")
    with pytest.raises(BadInput, match=r"no place for: fc_norm\.weight"):
        load_checkpoint(base, weights=tmp_path / "own.pt")
    (tmp_path / "own.toml").write_text(f"source = '{base}'\nweights = 'own.pt'\nconfig.model_args.global_pool = 'avg'")
    assert_matches(load_checkpoint(tmp_path / "own.toml", class_names="model"), tuned.expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('source = "b16"; size = 224', "not valid TOML.*line 1"),
        ('source = "C:\\Users\\me"', "single quotes"),
        ('source = "b16"\nwieghts = "a.pt"', "unknown field `wieghts`"),
        ("size = 224", "missing required field `source`"),
        ('source = "b16"\nsize = "big"', r"\$\.size"),
    ],
)
def test_a_bad_preset_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        load_checkpoint(tmp_path / "own.toml")


def test_configs_saved_on_windows(tmp_path):
    source = FAMILIES["dinov2"](tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert_matches(load_checkpoint(tmp_path), source.expected)
    (tmp_path / "config.json").write_text('{"model_type": "vit";}')
    with pytest.raises(BadInput, match=r"config\.json is not valid JSON.*line 1"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("vit", {"hidden_act": "relu"}),
        ("timm", {"model_args": {"global_pool": "max", "fc_norm": False}}),
        ("timm", {"model_args": {"act_layer": "elu"}}),
    ],
)
def test_unusual_settings_mean_what_they_mean_to_the_library(edited, family, changes):
    folder = edited(family, "config.json", changes)
    if family == "timm":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, **changes["model_args"]).eval()
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    assert_network_matches(load_checkpoint(folder), lambda pixels: getattr(out := model(pixels), "logits", out))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("vit", {"model_type": "brand_new"}, "no model type 'brand_new'"),
        ("vit", {"model_type": "pixtral", "architectures": None}, "no fixed grid"),
        ("vit", {"model_type": "siglip2_vision_model", "architectures": None}, "no fixed grid"),
        ("vit", {"model_type": None}, "neither a model_type"),
        ("vit", {"num_channels": 4}, r"has shape \(32, 3, 8, 8\) where the model needs \(32, 4, 8, 8\)"),
        ("vit", {"auto_map": {"AutoModel": "mine.Mine"}}, "code of its own"),
        ("vit", {"num_attention_heads": 0}, "transformers cannot open"),
        ("vit", {"num_hidden_layers": 10**9}, "the limit is"),
        ("vit", {"id2label": {"1": "a"}}, "id2label"),
        ("timm", {"model_args": {"brand_new": 1}}, "timm cannot open.*brand_new"),
    ],
)
def test_foreign_configs_are_refused_by_name(edited, family, changes, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(edited(family, "config.json", changes))


@pytest.mark.parametrize(
    ("family", "changes", "without"),
    [
        ("vit", {"size": 32}, ("image_processor_type", "resample", "image_mean", "image_std", "do_rescale")),
        ("vit", {"do_normalize": False, "resample": 0}, ()),
        ("vit", {"rescale_factor": 1 / 256, "resample": 1, "size": {"height": 24, "width": 40}}, ()),
        ("vit", {"do_center_crop": True, "crop_size": 32, "size": {"shortest_edge": 41}}, ()),
        ("deit", {"size": 40, "crop_size": 32}, ("do_center_crop", "resample", "image_mean", "image_std")),
        ("dinov2", {"size": 40, "crop_size": 32}, ("do_center_crop", "resample", "image_mean", "image_std")),
        (
            "clip",
            {"size": 32, "crop_size": 32, "feature_extractor_type": "CLIPFeatureExtractor"},
            ("image_processor_type", "resample", "image_mean", "image_std"),
        ),
        ("siglip", {}, ("resample", "image_mean", "image_std")),
    ],
)
@pytest.mark.slow(after=3)
def test_old_and_unusual_processor_configs(edited, family, changes, without):
    folder = edited(family, "preprocessor_config.json", changes, without)
    theirs = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    assert_preprocesses_like(load_checkpoint(folder), lambda image: theirs(image, return_tensors="pt").pixel_values[0])


def test_an_image_processor_inside_a_processor_config(tmp_path):
    source = FAMILIES["siglip"](tmp_path)
    alone = tmp_path / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {alone.read_text()}}}')
    alone.unlink()
    assert_preprocesses_like(load_checkpoint(tmp_path), source.preprocess)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoImageProcessor": "mine.Mine"}}, "code of its own"),
        ({"size": {"longest_edge": 32}}, "transform of transformers .* cannot run"),
        ({"image_std": [1, 0, 1]}, "deviation"),
        ({"size": 30}, "not a multiple"),
    ],
)
def test_foreign_preprocessing_is_refused_by_name(edited, changes, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(edited("vit", "preprocessor_config.json", changes))


def test_a_loaded_model_must_say_where_its_processor_is(tmp_path):
    model = FAMILIES["vit"](tmp_path).model
    model.config.name_or_path = ""
    with pytest.raises(BadInput, match=r"Set model\.config\.name_or_path"):
        load_checkpoint(model)
