"""Zero-shot heads, against the scores of the checkpoint's own library."""

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import vit_deploy
from tests.export.helpers import export
from tests.reference.tiny import FAMILIES
from vit_deploy.artefact.metrics import scores_of
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint

LABELS = ["cat", "rocket", "cat rocket"]


def with_tokenizer(family, folder):
    source = FAMILIES[family](folder)
    words = ["<s>", "</s>", "<unk>", "a", "photo", "of", "cat", "rocket"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    names = {"pad_token": "</s>", "unk_token": "<unk>", "model_input_names": ["input_ids"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    return source


def pixels_of(source):
    return torch.stack([source.preprocess(Image.open(path).convert("RGB")) for path in PHOTOS])


def our_logits(checkpoint, pixel_values):
    return checkpoint.model(pixel_values, Outputs(names=("logits",), judged=(), pool="cls"))["logits"].numpy()


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_scores_are_those_of_transformers_pipeline(family, tmp_path):
    source = with_tokenizer(family, tmp_path)
    checkpoint = load_checkpoint(**source.load_args, zero_shot=LABELS)
    scores = scores_of(our_logits(checkpoint, pixels_of(source)), checkpoint.model.arch.scoring)
    images = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pipeline = transformers.pipeline("zero-shot-image-classification", model=str(tmp_path), image_processor=images)
    for path, ours in zip(PHOTOS, scores, strict=True):
        answers = pipeline(str(path), candidate_labels=LABELS, hypothesis_template="a photo of a {}.")
        theirs = {answer["label"]: answer["score"] for answer in answers}
        np.testing.assert_allclose(ours, [theirs[label] for label in LABELS], atol=1e-5)
    assert np.ptp(scores) > 1e-2


@pytest.mark.parametrize("family", ["open_clip", "open_clip-timm"])
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.slow
def test_templates_are_averaged_as_open_clip_does(tiny, family, loaded):
    source, templates = tiny(family), ["a {}", "{} art"]
    checkpoint = load_checkpoint(
        source.model if loaded else source.load_args["model"], zero_shot=LABELS, templates=templates
    )
    model, pixel_values = source.model, pixels_of(source)
    rows = open_clip.build_zero_shot_classifier(
        model, open_clip.get_tokenizer("", context_length=16), LABELS, templates
    )
    with torch.no_grad():
        expected = model.logit_scale.exp() * model.encode_image(pixel_values, normalize=True) @ rows
        expected += 0 if model.logit_bias is None else model.logit_bias
    np.testing.assert_allclose(our_logits(checkpoint, pixel_values), expected, atol=1e-4)
    assert checkpoint.model.arch.scoring == ("softmax" if model.logit_bias is None else "sigmoid")


def test_the_export_classifies_and_verifies(tmp_path):
    source = with_tokenizer("clip", tmp_path / "source")
    (tmp_path / "labels.txt").write_bytes("\ufeffcat\r\nrocket\r\n\r\n".encode())
    result = export(source, tmp_path, precision="fp16", zero_shot=tmp_path / "labels.txt", template="a {}")
    expected = load_checkpoint(**source.load_args, zero_shot=LABELS[:2], templates="a {}")
    scores = scores_of(our_logits(expected, pixels_of(source)), "softmax")
    with vit_deploy.load(result.onnx, backend="cpu") as model:
        for (best, _), row in zip(model.classify(PHOTOS), scores, strict=True):
            assert (best.label, best.score) == (LABELS[row.argmax()], pytest.approx(row.max(), abs=2e-3))
    assert vit_deploy.verify(result.onnx, backend="cpu").parity[0].outputs["logits"].judged


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("vit", {}, "no text tower"),
        ("clip-projected-tower", {}, "no text tower"),
        ("clip", {}, "tokenizer"),
        ("open_clip", {"zero_shot": ["cat"]}, "two or more"),
        ("open_clip", {"zero_shot": ["cat", "very " * 20]}, "reads 16 tokens, and this is longer: 'a photo of a very"),
        ("open_clip", {"template": "a photo"}, "has no {}"),
        ("open_clip", {"class_names": LABELS}, "Leave `class_names` out"),
        ("open_clip", {"zero_shot": None, "template": "{}"}, "Add those"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny, family, options, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        export(tiny(family), tmp_path, **{"zero_shot": LABELS} | options)


def test_weights_without_the_text_tower_do_not_get_a_random_one(tmp_path):
    source = with_tokenizer("clip", tmp_path)
    vision = {key: value for key, value in source.model.state_dict().items() if not key.startswith("text_")}
    with pytest.raises(BadInput, match="no text tower"):
        load_checkpoint(**source.load_args, weights=vision, zero_shot=LABELS)
