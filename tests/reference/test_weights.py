"""Own weights, in the forms in which training code leaves them."""

import argparse
import collections
import datetime
import shutil
import types
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.reference.conftest import assert_matches, fine_tuned, outputs_of, prefixed, saved
from tests.reference.tiny import FAMILIES
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint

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
@pytest.mark.slow(after=3)
def test_wrappers_and_prefixes(base, tuned, tmp_path, wrapping):
    path = saved(tmp_path, WRAPPINGS[wrapping](tuned.state_dict()), "tuned.ckpt")
    checkpoint = fine_tuned(base, weights=path)
    assert_matches(checkpoint, outputs_of(tuned))
    assert checkpoint.origin.weights_file == str(path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.PTH"])
@pytest.mark.slow(after=1)
def test_half_precision_is_widened(base, tuned, tmp_path, dtype, name):
    save = (
        save_file if name.endswith("safetensors") else partial(torch.save, _use_new_zipfile_serialization="bin" in name)
    )
    save(tuned.to(dtype).state_dict(), tmp_path / name)
    assert_matches(fine_tuned(base, weights=tmp_path / name), outputs_of(tuned.float()))


def test_shards_by_folder_and_by_index(base, tuned, tmp_path):
    tuned.save_pretrained(tmp_path, max_shard_size="30KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    for weights in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert_matches(fine_tuned(base, weights=weights), outputs_of(tuned))
    shards[1].unlink()
    with pytest.raises(BadInput, match=f"{shards[1].name}.* is missing"):
        fine_tuned(base, weights=tmp_path)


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


@pytest.mark.parametrize(("raw", "average"), [("model", "model_ema"), ("student", "teacher")])
def test_one_of_several_sets_of_weights_is_asked_for(tiny, base, tuned, tmp_path, raw, average):
    contents = {raw: tiny("vit").model.state_dict(), average: torch.optim.swa_utils.AveragedModel(tuned).state_dict()}
    path = saved(tmp_path, contents)
    with pytest.raises(BadInput, match=f"`weights_key='{raw}'` or `weights_key='{average}'`"):
        fine_tuned(base, weights=path)
    with pytest.raises(BadInput, match="no single model under 'best'"):
        fine_tuned(base, weights=path, weights_key="best")
    assert_matches(fine_tuned(base, weights=path, weights_key=average), outputs_of(tuned))


def test_a_moving_average_inside_the_state_dict(tiny, base, tuned, tmp_path):
    path = saved(tmp_path, tiny("vit").model.state_dict() | prefixed("ema.", tuned.state_dict()))
    assert_matches(fine_tuned(base, weights=path, weights_key="ema"), outputs_of(tuned))
    assert_matches(fine_tuned(base, weights=path, weights_key="."), tiny("vit").expected)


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
        "timm": {"state_dict": raw, "state_dict_ema": average, "args": argparse.Namespace(model_ema=True)},
    }


@pytest.mark.parametrize("trainer", trainers({}, {}))
def test_the_weights_that_the_trainer_evaluates_are_taken(tiny, base, tuned, tmp_path, notes, trainer):
    layouts = trainers(*(prefixed("net.", model.state_dict()) for model in (tiny("vit").model, tuned)))
    assert_matches(fine_tuned(base, weights=saved(tmp_path, layouts[trainer])), outputs_of(tuned))
    assert "not those under" in notes[0]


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
    assert_matches(fine_tuned(base, weights=path), outputs_of(tuned))


def test_a_whole_pickled_model_is_refused_by_its_class(base, tuned, tmp_path):
    with pytest.raises(BadInput, match=r"ViTForImageClassification\), and loading it could run code|\(torch\.nn"):
        fine_tuned(base, weights=saved(tmp_path, tuned))


def test_a_state_dict_in_memory(base, tuned):
    for given in (tuned.state_dict(), {"epoch": 1, "model": tuned.state_dict()}):
        checkpoint = fine_tuned(base, weights=given)
        assert_matches(checkpoint, outputs_of(tuned))
        assert checkpoint.origin.weights_in_memory and "head" in checkpoint.source_check.compared
    with pytest.raises(BadInput, match="Pass a state dict as weights"):
        load_checkpoint(tuned.state_dict())


def test_two_unrelated_models_are_not_chosen_between(base, tuned, tmp_path):
    with pytest.raises(BadInput, match="several models: 'left' and 'right'"):
        fine_tuned(base, weights=saved(tmp_path, dict.fromkeys(("left", "right"), tuned.state_dict())))


class _Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code(base, tuned, tmp_path):
    path = saved(tmp_path, {"state_dict": tuned.state_dict(), "config": _Marker(tmp_path / "ran")})
    with pytest.raises(BadInput, match="could run code"):
        fine_tuned(base, weights=path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_a_truncated_file_is_named(base, tuned, tmp_path, name, share):
    path = tmp_path / name
    (torch.save if name == "w.pt" else save_file)(tuned.state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(BadInput, match=f"{name} is damaged"):
        fine_tuned(base, weights=path)


def test_a_git_lfs_pointer_is_recognised(base, tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(BadInput, match="git lfs pull"):
        fine_tuned(base, weights=tmp_path)


def test_the_parameters_outlive_their_file(tmp_path):
    source = FAMILIES["vit"](tmp_path)
    checkpoint = load_checkpoint(tmp_path)
    with (tmp_path / "model.safetensors").open("rb+") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_matches(checkpoint, source.expected)


def test_a_pickle_protocol_that_the_safe_loader_lacks_is_named(base, tuned, tmp_path):
    with pytest.raises(BadInput, match="pickle protocol 4"):
        fine_tuned(base, weights=saved(tmp_path, tuned.state_dict(), pickle_protocol=4))
