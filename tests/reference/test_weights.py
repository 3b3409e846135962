"""Own weights, in the forms in which training code leaves them."""

import argparse
import collections
import copy
import datetime
import json
import shutil
import types
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from tests.reference.conftest import assert_matches, assert_network_matches
from tests.reference.tiny import FAMILIES, LABELS, randomise, run_timm, run_transformers
from vit_deploy.errors import BadInput
from vit_deploy.reference.checkpoint import torch_device
from vit_deploy.reference.loading import load_checkpoint


@pytest.fixture
def base(tiny):
    return tiny("vit").load_args["model"]


@pytest.fixture
def tuned(tiny):
    return randomise(copy.deepcopy(tiny("vit").model), seed=1)


def outputs_of(model, prefix=1):
    return partial(run_transformers, model, prefix)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def saved(folder, contents, name="tuned.pt", **options):
    torch.save(contents, folder / name, **options)
    return folder / name


WRAPPINGS = {
    "plain": lambda state: state,
    "DataParallel": partial(prefixed, "module."),
    "compiled": partial(prefixed, "_orig_mod."),
    "both, in a model": partial(prefixed, "module.model._orig_mod."),
    "Lightning": lambda state: {
        "epoch": 3,
        "state_dict": prefixed("model.", state),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
    },
    "training script": lambda state: {
        "model_state_dict": state,
        "optimizer": {"state": {0: {"step": torch.tensor(3)}}},
        "loss": torch.tensor(0.5),
        "args": argparse.Namespace(lr=0.1),
    },
    "activation checkpointing": lambda state: {
        key.replace(".attention.", "._checkpoint_wrapped_module.attention."): value for key, value in state.items()
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrappers_and_prefixes(base, tuned, tmp_path, wrapping):
    path = saved(tmp_path, WRAPPINGS[wrapping](tuned.state_dict()), "tuned.ckpt")
    checkpoint = load_checkpoint(base, weights=path)
    assert_matches(checkpoint, outputs_of(tuned))
    assert checkpoint.origin.weights_file == str(path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.PTH"])
def test_half_precision_is_widened(base, tuned, tmp_path, dtype, name):
    save = (
        save_file if name.endswith("safetensors") else partial(torch.save, _use_new_zipfile_serialization="bin" in name)
    )
    save(tuned.to(dtype).state_dict(), tmp_path / name)
    assert_matches(load_checkpoint(base, weights=tmp_path / name), outputs_of(tuned.float()))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("vit", ".attention.attention.query.", ".attention.q_proj."),
        ("deit-distilled", ".intermediate.dense.", ".mlp.fc1."),
        ("dinov2-swiglu", ".weights_in.", ".gate_proj."),
    ],
)
def test_key_names_of_transformers_4_and_5(tiny, tmp_path, family, old, new):
    source = tiny(family)
    on_disk, in_memory = load_file(Path(source.load_args["model"], "model.safetensors")), source.model.state_dict()
    for part, state in ((old, on_disk), (new, in_memory)):
        assert any(part in key for key in state)
        assert_matches(load_checkpoint(**source.load_args, weights=saved(tmp_path, state)), source.expected)


def test_shards_by_folder_and_by_index(base, tuned, tmp_path):
    tuned.save_pretrained(tmp_path, max_shard_size="30KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    for weights in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert_matches(load_checkpoint(base, weights=weights), outputs_of(tuned))
    shards[1].unlink()
    with pytest.raises(BadInput, match=f"{shards[1].name}.* is missing"):
        load_checkpoint(base, weights=tmp_path)


def test_a_folder_with_one_oddly_named_file(base, tuned, tmp_path):
    folder = shutil.copytree(base, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(BadInput, match="has no weights"):
        load_checkpoint(folder)
    saved(folder, tuned.state_dict(), "best.pth")
    saved(folder, {}, "optimizer.pt")
    assert_matches(load_checkpoint(folder), outputs_of(tuned))
    saved(folder, tuned.state_dict(), "last.pth")
    with pytest.raises(BadInput, match=r"several weight files: best\.pth, last\.pth"):
        load_checkpoint(folder)


@pytest.mark.parametrize(
    ("raw", "average"), [("model", "model_ema"), ("state_dict", "state_dict_ema"), ("student", "teacher")]
)
def test_the_moving_average_is_taken_and_named(tiny, base, tuned, tmp_path, notes, raw, average):
    contents = {raw: tiny("vit").model.state_dict(), average: torch.optim.swa_utils.AveragedModel(tuned).state_dict()}
    assert_matches(load_checkpoint(base, weights=saved(tmp_path, contents)), outputs_of(tuned))
    assert f"Took the averaged (EMA) weights under '{average}', not those under '{raw}'. For the others" in notes[0]


def test_a_moving_average_inside_the_state_dict(tiny, base, tuned, tmp_path):
    state = tiny("vit").model.state_dict() | prefixed("ema.", tuned.state_dict())
    assert_matches(load_checkpoint(base, weights=saved(tmp_path, state)), outputs_of(tuned))


def trainers(raw, average):
    """As each one's own checkpoint hook lays them out."""
    steps = torch.tensor(9)
    return {
        "MMEngine": {"state_dict": average, "ema_state_dict": {"steps": steps} | prefixed("module.", raw)},
        "Lightning": {"state_dict": average, "current_model_state": raw, "averaging_state": {"n_averaged": steps}},
        "Lightning SWA": {
            "state_dict": average,
            "callbacks": {"StochasticWeightAveraging": {"average_model_state": raw}},
        },
        "Lightning, own copy": {"state_dict": raw | prefixed("ema.module.", average)},
        "timm": {"state_dict": raw, "state_dict_ema": average, "args": argparse.Namespace(model_ema=True)},
        "ema-pytorch": {"ema": prefixed("online_model.", raw) | prefixed("ema_model.", average)},
    }


@pytest.mark.parametrize("trainer", trainers({}, {}))
def test_the_weights_that_the_trainer_evaluates_are_taken(tiny, base, tuned, tmp_path, notes, trainer):
    layouts = trainers(*(prefixed("net.", model.state_dict()) for model in (tiny("vit").model, tuned)))
    assert_matches(load_checkpoint(base, weights=saved(tmp_path, layouts[trainer])), outputs_of(tuned))
    assert "For the others" in notes[0]


@pytest.mark.parametrize("zipped", [True, False])
def test_bookkeeping_objects_are_passed_over(base, tuned, tmp_path, zipped):
    settings = {
        "best": np.mean([0.8, 0.9]),
        "counts": np.arange(3),
        "data": Path("/data"),
        "on windows": PureWindowsPath("C:/data"),
        "started": datetime.datetime(2020, 1, 1),
        "version": torch.__version__,
        "loss": torch.nn.CrossEntropyLoss(weight=torch.ones(5)) if zipped else None,
        "optimizer": partial(torch.optim.AdamW, lr=0.1),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "args": types.SimpleNamespace(epochs=range(3), rng=np.random.RandomState(0).get_state()),
    }
    contents = {"state_dict": tuned.state_dict(), "hyper_parameters": settings}
    path = saved(tmp_path, contents, _use_new_zipfile_serialization=zipped)
    assert_matches(load_checkpoint(base, weights=path), outputs_of(tuned))


def test_a_whole_pickled_model_is_refused_by_its_class(base, tuned, tmp_path):
    with pytest.raises(BadInput, match=r"ViTForImageClassification\), and loading it could run code|\(torch\.nn"):
        load_checkpoint(base, weights=saved(tmp_path, tuned))


def test_a_state_dict_in_memory(base, tuned):
    for given in (tuned.state_dict(), {"epoch": 1, "model": tuned.state_dict()}):
        checkpoint = load_checkpoint(base, weights=given)
        assert_matches(checkpoint, outputs_of(tuned))
        assert checkpoint.origin.weights_in_memory and "head" in checkpoint.source_check.compared
    with pytest.raises(BadInput, match="Pass a state dict as weights"):
        load_checkpoint(tuned.state_dict())


def test_a_trainers_output_folder_gives_its_best_checkpoint_or_else_its_last(tiny, base, tuned, tmp_path, notes):
    for step, model in ((500, tuned), (1000, tiny("vit").model)):
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        shutil.copy(Path(base, "preprocessor_config.json"), tmp_path / f"checkpoint-{step}")
    assert_matches(load_checkpoint(tmp_path), tiny("vit").expected)
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text('{"best_model_checkpoint": "moved/checkpoint-500"}')
    for checkpoint in (load_checkpoint(tmp_path), load_checkpoint(base, weights=tmp_path)):
        assert_matches(checkpoint, outputs_of(tuned))
    assert "checkpoint-1000, the last" in notes[0] and "checkpoint-500, the best" in notes[1]


def test_configs_beside_the_weights_are_never_taken_or_left_in_silence(base, tmp_path, notes):
    source = FAMILIES["vit"](tmp_path, hidden_act="quick_gelu")
    assert_matches(load_checkpoint(base, weights=tmp_path), source.expected)
    assert "Took config.json and preprocessor_config.json" in notes[0]
    renamed = (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
    assert load_checkpoint(base, weights=renamed).model.arch.activation == "gelu"
    assert any("not config.json" in note and f"--model {tmp_path}" in note for note in notes)
    assert_matches(load_checkpoint(tmp_path, weights=renamed), source.expected)


@pytest.mark.parametrize(
    ("key", "cure"),
    [("vit.layers.0.attention.q_norm.weight", "whose config fits"), ("mlp.2.weight", "one linear layer")],
)
def test_a_refusal_names_what_is_lacking(base, tuned, key, cure):
    with pytest.raises(BadInput, match=cure):
        load_checkpoint(base, weights=tuned.state_dict() | {key: torch.ones(16)})


def test_two_unrelated_models_are_not_chosen_between(base, tuned, tmp_path):
    with pytest.raises(BadInput, match="several models: 'left' and 'right'"):
        load_checkpoint(base, weights=saved(tmp_path, dict.fromkeys(("left", "right"), tuned.state_dict())))


def test_tensors_outside_the_model_are_named(tiny, tmp_path, notes):
    source = tiny("dinov2")
    state = prefixed("backbone.", source.model.state_dict()) | {"neck.weight": torch.ones(3, 32, 1, 1)}
    assert_matches(load_checkpoint(**source.load_args, weights=saved(tmp_path, state)), source.expected)
    assert any("Left out" in note and "neck.weight" in note for note in notes)


def test_a_head_of_another_size(base, tuned, tmp_path, notes):
    tuned.classifier = torch.nn.Linear(32, 3)
    path = saved(tmp_path, tuned.state_dict())
    checkpoint = load_checkpoint(base, weights=path, class_names=["a", "b", "c"])
    assert_matches(checkpoint, outputs_of(tuned))
    assert checkpoint.labels == ("a", "b", "c")
    assert load_checkpoint(base, weights=path).labels == ("0", "1", "2")
    assert "--class-names" in notes[-1]
    with pytest.raises(BadInput, match="3 classes, but 5 names"):
        load_checkpoint(base, weights=path, class_names=LABELS)


@pytest.mark.parametrize(("trunk", "family"), [("dinov2", "dinov2-classifier"), ("clip", "clip-classifier")])
def test_a_head_on_a_model_that_had_none(tiny, tmp_path, trunk, family):
    source = tiny(family)
    path = saved(tmp_path, source.model.state_dict())
    assert_matches(load_checkpoint(**tiny(trunk).load_args, weights=path), source.expected)


def test_class_names_need_a_head(tiny):
    with pytest.raises(BadInput, match="no classification head"):
        load_checkpoint(**tiny("dinov2").load_args, class_names=["a"])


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


def test_weights_that_were_trained_at_another_size(base, tmp_path):
    source = FAMILIES["vit"](tmp_path, image_size=48)
    path = saved(tmp_path, source.model.state_dict())
    with pytest.raises(BadInput, match="give that size with `size`"):
        load_checkpoint(base, weights=path)
    assert_matches(load_checkpoint(base, weights=path, size=(48, 48)), source.expected)


def test_names_from_the_training_code_of_dinov2(tiny, tmp_path):
    source = tiny("timm-swiglu")
    state = {"mask_token": torch.ones(1, 32)}
    for key, value in source.model.state_dict().items():
        state[key.replace("blocks.", "blocks.0.").replace("fc1", "w12").replace("fc2", "w3")] = value
    checkpoint = load_checkpoint(**source.load_args, weights=saved(tmp_path, state))
    assert_matches(checkpoint, partial(run_timm, source.model))


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        ("layers.1.mlp.fc2.bias", r"layers\.1\.mlp\.fc2\.bias"),
        ("layers.0.attention.k_proj.weight", r"layers\.0\.attention\.k_proj\.weight"),
        ("cls_token", "cls_token"),
        ("classifier", "the head's"),
    ],
)
def test_an_unfilled_parameter_is_named(base, tuned, tmp_path, dropped, named):
    state = {key: value for key, value in tuned.state_dict().items() if dropped not in key}
    with pytest.raises(BadInput, match=f"unfilled: .*{named}\\.\n"):
        load_checkpoint(base, weights=saved(tmp_path, state))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("vit.layers.0.attention.q_norm.weight", torch.ones(16), r"no place for: vit\.layers\.0\.attention\.q_norm"),
        ("vit.layers.2.mlp.fc1.bias", torch.ones(64), "no place for"),
        ("vit.layers.0.mlp.fc1.weight", torch.ones(32, 64), r"fc1\.weight has shape \(32, 64\) where"),
        ("vit.layers.0.attention.k_proj.weight", torch.ones(32, 8), r"k_proj\.weight has shape"),
        ("vit.layernorm.bias", torch.full([32], torch.nan), r"vit\.layernorm\.bias holds NaN"),
        ("vit.layernorm.bias", torch.ones(32, dtype=torch.int8), "unquantized"),
    ],
)
def test_wrong_tensors_are_named(base, tuned, tmp_path, key, value, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(base, weights=saved(tmp_path, tuned.state_dict() | {key: value}))


@pytest.mark.parametrize("family", ["timm", "torchvision"])
def test_weights_from_another_library_are_recognised(tiny, base, tmp_path, family):
    with pytest.raises(BadInput, match=f"those of {family}"):
        load_checkpoint(base, weights=saved(tmp_path, tiny(family).model.state_dict()))


def test_an_untrained_head_is_left_out(base, tuned, tmp_path, notes):
    tuned.classifier.weight.data.zero_()
    tuned.classifier.bias.data.zero_()
    checkpoint = load_checkpoint(base, weights=saved(tmp_path, tuned.state_dict()))
    assert (checkpoint.model.head, checkpoint.labels) == (None, ())
    assert "untrained" in notes[-1]


def test_a_head_that_only_looks_fresh_is_kept_with_a_caution(tiny, notes):
    folder = tiny("vit-headless").load_args["model"]
    model = transformers.ViTForImageClassification.from_pretrained(folder, num_labels=20)
    assert_matches(load_checkpoint(model), outputs_of(model))
    assert any("newly made" in note for note in notes)


class _Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code(base, tuned, tmp_path):
    path = saved(tmp_path, {"state_dict": tuned.state_dict(), "config": _Marker(tmp_path / "ran")})
    with pytest.raises(BadInput, match="could run code"):
        load_checkpoint(base, weights=path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_a_truncated_file_is_named(base, tuned, tmp_path, name, share):
    path = tmp_path / name
    (torch.save if name == "w.pt" else save_file)(tuned.state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(BadInput, match=f"{name} is damaged"):
        load_checkpoint(base, weights=path)


def test_a_git_lfs_pointer_is_recognised(base, tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(BadInput, match="git lfs pull"):
        load_checkpoint(base, weights=tmp_path)


def test_the_parameters_outlive_their_file(tmp_path):
    source = FAMILIES["vit"](tmp_path)
    checkpoint = load_checkpoint(tmp_path)
    with (tmp_path / "model.safetensors").open("rb+") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_matches(checkpoint, source.expected)


def test_wrapped_and_half_precision_loaded_models(tuned):
    half = torch.nn.DataParallel(tuned.bfloat16())
    checkpoint = load_checkpoint(half)
    assert next(half.parameters()).dtype == torch.bfloat16
    assert_matches(checkpoint, outputs_of(tuned.float()))


def test_a_loaded_model_with_replaced_layers(tuned):
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    tuned.classifier = torch.nn.Identity()
    assert load_checkpoint(tuned).model.head is None
    tuned.vit.layers[0].mlp.activation_fn = Doubled()
    assert_network_matches(load_checkpoint(tuned), lambda pixels: {"embedding": tuned(pixels).logits})


def test_a_training_scripts_own_config_is_not_the_models(base, tuned, tmp_path):
    save_file(tuned.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "mine", "lr": 0.1}')
    assert_matches(load_checkpoint(base, weights=tmp_path), outputs_of(tuned))


def test_a_head_that_may_read_the_pooler_is_refused(tiny, tmp_path):
    source = tiny("vit")
    torch.save(source.model.state_dict() | {"vit.pooler.dense.weight": torch.eye(32)}, tmp_path / "own.pt")
    with pytest.raises(BadInput, match=r"(?s)a head and a pooler.*`head_input='pooler'`"):
        load_checkpoint(**source.load_args, weights=tmp_path / "own.pt")


def test_a_gpu_that_pytorch_has_no_kernels_for_is_named_and_left(monkeypatch, notes):
    def no_kernel(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert torch_device.__wrapped__().type == "cpu" and "no kernel image" in notes[0]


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
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(BadInput, match="Dense module after the model"):
        load_checkpoint(tmp_path)


def test_a_pickle_protocol_that_the_safe_loader_lacks_is_named(base, tuned, tmp_path):
    with pytest.raises(BadInput, match="pickle protocol 4"):
        load_checkpoint(base, weights=saved(tmp_path, tuned.state_dict(), pickle_protocol=4))
