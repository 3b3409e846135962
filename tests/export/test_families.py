"""Every family and option, through the whole export, against its source library."""

import shutil

import numpy as np
import onnx
import pytest

import vit_deploy
from tests.export.helpers import HAS_RTX, answers, cosines, export, layers, nodes
from tests.reference.tiny import PATCH, WIDTH
from vit_deploy.errors import BadInput
from vit_deploy.graph import storage
from vit_deploy.photos import PHOTOS


def assert_matches(result, source, token_block=None):
    for batch in (1, 3):
        actual, expected = answers(result.onnx, source, PHOTOS[:batch], token_block)
        for name, values in actual.items():
            np.testing.assert_allclose(values, expected[name], atol=1e-4, rtol=0, err_msg=name)
    assert result.simplified
    assert {node.domain for node in nodes(result.onnx)} == {""}
    assert not HAS_RTX or result.plan.stat().st_size > 1000
    return actual


# The others trace to no layer that these and the tests below lack.
TRACED = "deit-distilled dinov2-registers siglip-rim timm-average timm-qk-norm dinov3 aimv2 "
TRACED += "timm-eva02-clip timm-perception timm-perception-spatial"


@pytest.mark.parametrize("family", TRACED.split())
@pytest.mark.slow(after=1)
def test_family_matches_its_source_and_compiles(tiny, family, tmp_path):
    assert "embedding" in assert_matches(export(tiny(family), tmp_path, precision="fp32"), tiny(family))


@pytest.mark.parametrize("family", ["dinov2-registers", "clip", "siglip"])
@pytest.mark.slow(after=1)
def test_last_tokens(tiny, family, tmp_path):
    result = export(tiny(family), tmp_path, precision="fp32", outputs="embedding,tokens")
    assert assert_matches(result, tiny(family))["tokens"].shape == (3, 16, WIDTH)


@pytest.mark.slow
def test_tokens_of_an_earlier_block_drop_the_later_ones(tiny, tmp_path):
    result = export(tiny("clip"), tmp_path, precision="fp32", outputs=["tokens"], token_block=-2)
    assert list(assert_matches(result, tiny("clip"), token_block=0)) == ["tokens"]
    assert layers(result.onnx, "Softmax") == ["blocks.0.attn.scores"]


@pytest.mark.slow
def test_tokens_of_several_blocks(tiny, tmp_path):
    source = tiny("timm-dinov3")
    result = export(source, tmp_path, precision="fp32", token_block="0,-1", size=(3 * PATCH, 5 * PATCH))
    for block in (0, 1):
        actual, expected = answers(result.onnx, source, PHOTOS, block)
        np.testing.assert_allclose(actual[f"tokens_{block}"], expected["tokens"], atol=1e-4)
    assert list(actual) == ["tokens_0", "tokens_1"]


@pytest.mark.slow
def test_non_square_float_input_with_tokens_of_an_earlier_block(tiny, tmp_path):
    options = {"size": f"{3 * PATCH}x{5 * PATCH}", "input": "float", "outputs": "logits,tokens", "token_block": 0}
    result = export(tiny("vit"), tmp_path, precision="fp32", **options)
    assert_matches(result, tiny("vit"), token_block=0)
    (pixels,) = onnx.load(result.onnx).graph.input
    dims = [dim.dim_param or dim.dim_value for dim in pixels.type.tensor_type.shape.dim]
    assert (pixels.name, dims) == ("pixel_values", ["batch", 3, 3 * PATCH, 5 * PATCH])


@pytest.mark.slow
def test_non_square_pixels(tiny, tmp_path):
    assert_matches(export(tiny("dinov2"), tmp_path, precision="fp32", size=(5 * PATCH, 3 * PATCH)), tiny("dinov2"))


@pytest.mark.slow
def test_mean_pooling_changes_the_embedding_and_not_the_logits(tiny, tmp_path):
    actual, expected = answers(export(tiny("vit"), tmp_path, precision="fp32", pool="mean").onnx, tiny("vit"), PHOTOS)
    np.testing.assert_allclose(actual["embedding"], expected["tokens"].mean(1), atol=1e-4)
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)


@pytest.mark.parametrize("family", ["siglip", "dinov2-swiglu", "clip-classifier"])
@pytest.mark.slow
def test_fp16_of_the_less_usual_layers(tiny, family, tmp_path):
    actual, expected = answers(export(tiny(family), tmp_path, precision="fp16").onnx, tiny(family), PHOTOS)
    assert cosines(actual["embedding"], expected["embedding"]).min() > 0.9999


@pytest.mark.slow
def test_a_loaded_model_is_exported_and_left_unchanged(tiny, tmp_path):
    source = tiny("timm")
    before = {name: value.clone() for name, value in source.model.state_dict().items()}
    result = vit_deploy.export(source.model, tmp_path / "vit", target="cpu", max_batch=2)
    actual, expected = answers(result.onnx, source, PHOTOS)
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)
    assert all(value.equal(before[name]) for name, value in source.model.state_dict().items())
    assert result.precision == "fp32" and result.plan is None


@pytest.mark.slow
def test_a_graph_with_external_weights_can_be_moved(tiny, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SINGLE_FILE_LIMIT", 1000)
    export(tiny("vit"), tmp_path / "here", precision="int8", calibration=photos, min_cosine=0.98)
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert vit_deploy.verify(moved / "vit.onnx", images=photos, per_block=True, backend="cpu")
    assert not HAS_RTX or vit_deploy.build(moved / "vit.onnx", target="rtx").size > 1000
    weights = moved / "vit.onnx.data"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(BadInput, match=r"vit\.onnx\.data does not match"):
        vit_deploy.load(moved / "vit.onnx")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("dinov2", {"outputs": "logits"}, "no classifier"),
        ("vit", {"outputs": "logits,patches"}, "logits, embedding, tokens"),
        ("vit", {"token_block": 0}, "Add tokens"),
        ("vit", {"outputs": "tokens", "token_block": 2}, "from 0 to 1"),
        ("vit", {"token_block": "1,-1"}, "names a block twice"),
        ("vit", {"outputs": "tokens", "pool": "mean"}, "Add embedding"),
        ("siglip", {"pool": "cls"}, "no class token"),
        ("vit", {"size": "224x"}, "HEIGHTxWIDTH"),
        ("vit", {"size": 30}, "multiple"),
        ("vit", {"precision": "int4"}, "fp32, fp16, bf16, int8, fp8"),
        ("vit", {"min_cosine": float("nan")}, "`min_cosine`"),
        ("vit", {"min_cosine": 99}, "`min_cosine`"),
        ("vit", {"keep_fp32": "blocks.0.mlp.fc3"}, r"nearest names are blocks\.0\.mlp\.fc"),
        ("vit", {"opt_batch": 8}, "above `max_batch=4`"),
        ("vit", {"images": "no/such/folder"}, "folder"),
    ],
)
def test_bad_options_are_named_and_write_nothing(tiny, family, options, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        export(tiny(family), tmp_path, **options)
    assert not list(tmp_path.iterdir())
