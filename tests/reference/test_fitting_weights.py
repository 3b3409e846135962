"""How own weights fill a model: their names, shapes and heads."""

from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.reference.conftest import assert_matches, fine_tuned, outputs_of, prefixed, saved
from tests.reference.tiny import FAMILIES, LABELS, run_timm
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("vit", ".attention.attention.query.", ".attention.q_proj."),
        ("deit-distilled", ".intermediate.dense.", ".mlp.fc1."),
        ("dinov2-swiglu", ".weights_in.", ".gate_proj."),
    ],
)
@pytest.mark.slow(after=2)
def test_key_names_of_transformers_4_and_5(tiny, tmp_path, family, old, new):
    source = tiny(family)
    on_disk, in_memory = load_file(Path(source.load_args["model"], "model.safetensors")), source.model.state_dict()
    for part, state in ((old, on_disk), (new, in_memory)):
        assert any(part in key for key in state)
        path, names = saved(tmp_path, state), None if family.startswith("dinov2") else LABELS
        assert_matches(load_checkpoint(**source.load_args, weights=path, class_names=names), source.expected)


@pytest.mark.parametrize(
    ("key", "cure"),
    [("vit.layers.0.attention.q_norm.weight", "whose config fits"), ("mlp.2.weight", "one linear layer")],
)
def test_a_refusal_names_what_is_lacking(base, tuned, key, cure):
    with pytest.raises(BadInput, match=cure):
        load_checkpoint(base, weights=tuned.state_dict() | {key: torch.ones(16)})


def test_trained_tensors_are_left_out_only_when_that_is_asked_for(tiny, tmp_path, notes):
    source = tiny("dinov2")
    state = prefixed("backbone.", source.model.state_dict()) | {"neck.weight": torch.ones(3, 32, 1, 1)}
    with pytest.raises(BadInput, match=r"(?s)no place for: neck\.weight.*`head_input='none'`"):
        load_checkpoint(**source.load_args, weights=state | {"best_acc": torch.tensor(0.9)})
    assert_matches(load_checkpoint(**source.load_args, weights=state, head_input="none"), source.expected)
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


def test_weights_that_were_trained_at_another_size(base, tmp_path):
    source = FAMILIES["vit"](tmp_path / "elsewhere", image_size=48)
    path = saved(tmp_path, source.model.state_dict())
    with pytest.raises(BadInput, match="give that size with `size`"):
        fine_tuned(base, weights=path)
    assert_matches(fine_tuned(base, weights=path, size=(48, 48)), source.expected)


def test_class_names_are_not_carried_over_to_bare_weights_unasked(base, tuned):
    with pytest.raises(BadInput, match=r"(?s)do not name their 5 classes.*`class_names='model'`"):
        load_checkpoint(base, weights=tuned.state_dict())
    assert fine_tuned(base, weights=tuned.state_dict()).labels == LABELS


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
    assert "all zeros" in notes[-1]


@pytest.mark.parametrize("made_by", ["transformers", "torch"])
def test_a_head_that_was_never_trained_is_refused(tiny, made_by):
    folder = tiny("vit-headless").load_args["model"]
    model = transformers.ViTForImageClassification.from_pretrained(folder, num_labels=40)
    if made_by == "torch":
        model.classifier = torch.nn.Linear(32, 40).eval()
    with pytest.raises(BadInput, match="never trained"):
        load_checkpoint(model)
    optimizer = torch.optim.AdamW(model.classifier.parameters(), 1e-4)
    for _ in range(30):
        optimizer.zero_grad()
        model.classifier(torch.ones(1, 32)).log_softmax(1)[0, 0].neg().backward()
        optimizer.step()
    assert_matches(load_checkpoint(model), outputs_of(model))


def test_a_head_that_may_read_the_pooler_is_refused(tiny, tmp_path):
    source = tiny("vit")
    torch.save(source.model.state_dict() | {"vit.pooler.dense.weight": torch.eye(32)}, tmp_path / "own.pt")
    with pytest.raises(BadInput, match=r"do not record what a head reads"):
        load_checkpoint(**source.load_args, weights=tmp_path / "own.pt")
