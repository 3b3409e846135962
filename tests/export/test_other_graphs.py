"""ONNX files that another tool wrote, as the model."""

import numpy as np
import onnx
import pytest
import torch

import vit_deploy
from tests.export.helpers import COMPILED, cosines
from tests.export.test_own_modules import own_answers
from tests.reference.homemade import PREPROCESSING
from tests.reference.tiny import LABELS
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS


def stock(model, path, batch=None, **options):
    axes = {} if batch else {"dynamic_axes": {"pixel_values": {0: "batch"}}}
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.zeros(batch or 2, 3, 32, 32),), path, verbose=False, **names | axes | options)
    return path


@pytest.mark.parametrize(
    ("how", "precision"),
    [
        ({}, "fp16"),
        ({"dynamo": False, "opset_version": 14}, "fp16"),
        ({"dynamo": False, "opset_version": 17, "batch": 1}, "fp32"),
    ],
    ids=["today's", "with norms spelt out", "a fixed batch"],
)
@pytest.mark.slow
def test_it_is_lowered_judged_and_given_a_manifest(tiny, how, precision, tmp_path):
    model = tiny("vit").model
    theirs = stock(model, tmp_path / "stock.onnx", **how)
    options = {"preprocessing": PREPROCESSING, "class_names": LABELS, "precision": precision, "max_batch": 4}
    result = vit_deploy.export(theirs, tmp_path / "vit", target=COMPILED, **options)
    with vit_deploy.load(result.onnx, backend="cpu", check=True) as ours:
        expected = own_answers(model, ours.manifest.preprocessing).logits.numpy()
        assert cosines(ours.run(ours.preprocess(PHOTOS))["logits"], expected).min() > 0.9999
        assert ours.classify(PHOTOS[0])[0][0].label == LABELS[expected[0].argmax()]
    weights = {tensor.data_type for tensor in onnx.load(result.onnx).graph.initializer if np.prod(tensor.dims) > 1000}
    assert weights == {onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.FLOAT}
    assert result.simplified and vit_deploy.verify(result.onnx, backend="cpu").parity
    stock(tiny("deit").model, theirs, **how)
    with pytest.raises(BadInput, match="not the weights"):
        vit_deploy.verify(result.onnx, backend="cpu")


def test_what_cannot_be_done_with_a_graph_is_refused(tiny, fp16, photos, tmp_path):
    theirs = stock(tiny("vit").model, tmp_path / "stock.onnx", dynamo=False)
    fixed = stock(tiny("vit").model, tmp_path / "fixed.onnx", batch=4, dynamo=False)
    before = theirs.read_bytes()
    for model, options, message in (
        (theirs, {"preprocessing": None}, r"stock\.onnx does not say how images are prepared"),
        (theirs, {"precision": "int8", "calibration": photos}, "Give `model` the module"),
        (theirs, {"preprocessing": PREPROCESSING | {"size": 48}}, r"stock\.onnx cannot run on images"),
        (theirs, {"out": theirs}, "input"),
        (fixed, {}, "fixed batch of 4"),
        (fp16.onnx, {}, "an export already"),
        (tmp_path / "gone.onnx", {}, "There is no file"),
    ):
        with pytest.raises(BadInput, match=message):
            vit_deploy.export(
                model, **{"out": tmp_path / "vit", "target": "cpu", "preprocessing": PREPROCESSING} | options
            )
    assert theirs.read_bytes() == before
