"""INT8 and FP8 through the whole export."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image
from safetensors.torch import load_file, save_file

import vit_deploy
from tests.export.helpers import answers, cosines, export, in_true_fp16, layers, needs_rtx, nodes, write_photos
from tests.reference.tiny import FAMILIES, SIZE, WIDTH
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.errors import BadInput, CheckFailed, VitDeployError

LINEARS = [f"blocks.{block}.{name}" for block in (0, 1) for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")]
ATTENTION = "blocks.0.attn.scores"  # in the last block only the class token asks, which stays in float
BEHIND_FLOAT = "blocks.1.attn.proj"
IN_INT8 = [name for name in LINEARS if name != BEHIND_FLOAT]


@pytest.fixture(scope="module")
def int8(tiny, photos, tmp_path_factory):
    return export(tiny("vit"), tmp_path_factory.mktemp("int8"), precision="int8", calibration=photos)


def embedding_cosine(result, source, images):
    actual, expected = answers(result.onnx, source, sorted(images.iterdir()))
    return cosines(actual["embedding"], expected["embedding"]).mean()


def constants(graph):
    return {tensor.name: tensor for tensor in onnx.load(graph).graph.initializer}


@needs_rtx
def test_qdq_is_symmetric_and_sits_on_the_products_alone(int8):
    assert layers(int8.onnx, "QuantizeLinear") == [LINEARS[0], *[ATTENTION] * 4, *IN_INT8[1:]]
    assert layers(int8.onnx, "Sub") == ["patch_embed"]
    graph, stored = nodes(int8.onnx), constants(int8.onnx)
    for node in nodes(int8.onnx, "DequantizeLinear"):
        scale, zero = (stored[name] for name in node.input[1:])
        assert (scale.data_type, zero.data_type) == (TensorProto.FLOAT16, TensorProto.INT8)
        assert (numpy_helper.to_array(scale) > 0).all() and not numpy_helper.to_array(zero).any()
        assert not scale.dims
        assert [reader.op_type for reader in graph if node.output[0] in reader.input] == ["MatMul"]
    assert int8.plan.stat().st_size > 1000


@needs_rtx
def test_the_budget_holds_on_new_images_in_true_fp16(tiny, int8, other_photos):
    images = sorted(other_photos.iterdir())
    with vit_deploy.load(int8.onnx, backend="cpu") as model:
        actual = in_true_fp16(int8.onnx, model.preprocess(images))
    _, expected = answers(int8.onnx, tiny("vit"), images)
    assert 0.999 < cosines(actual["embedding"], expected["embedding"]).mean() < 0.999999


@needs_rtx
def test_it_is_judged_on_images_that_set_no_scales(int8):
    assert (int8.quantization.calibration_images, int8.quantization.held_out_images) == (16, 16)
    assert int8.parity[0].images == 16 and "held out" in int8.parity[0].image_set
    assert int8.quantization.kept_float == (BEHIND_FLOAT,)
    # Nearly all of the rest is the patch embedding, which is a third of so shallow a model's work.
    in_float = (1 - int8.quantization.quantized_share) * read_manifest(int8.onnx).multiply_adds
    assert in_float == pytest.approx(3 * SIZE**2 * WIDTH, rel=0.03)
    precisions = read_manifest(int8.onnx).layer_precisions
    assert {name for name in precisions if precisions[name] == "int8"} - {ATTENTION} == set(IN_INT8)


@pytest.mark.slow
def test_the_same_images_under_other_names_give_the_same_graph(tiny, int8, photos, tmp_path, notes):
    (tmp_path / "renamed").mkdir()
    for index, path in enumerate(sorted(photos.iterdir(), reverse=True)):
        shutil.copy(path, tmp_path / "renamed" / f"{index}.png")
    again = export(tiny("vit"), tmp_path, precision="int8", calibration=tmp_path / "renamed", images=photos)
    assert again.onnx.read_bytes() == int8.onnx.read_bytes()
    assert again.parity[0].images == 16 and any("32 of the --images calibrate or search" in note for note in notes)


@needs_rtx
@pytest.mark.parametrize("family", ["dinov2-swiglu", "siglip", "clip"])
@pytest.mark.slow
def test_other_activations_and_poolings(tiny, family, photos, other_photos, tmp_path):
    result = export(tiny(family), tmp_path, precision="int8", calibration=photos)
    assert result.quantization.kept_float == (() if family == "siglip" else (BEHIND_FLOAT,))
    assert embedding_cosine(result, tiny(family), other_photos) > 0.999


@needs_rtx
@pytest.mark.slow
def test_fp8(tiny, photos, other_photos, tmp_path):
    result = export(tiny("dinov2"), tmp_path, precision="fp8", calibration=photos, compute_capability="8.9")
    assert constants(result.onnx)["blocks.0.mlp.fc1.weight"].data_type == TensorProto.FLOAT8E4M3FN
    assert embedding_cosine(result, tiny("dinov2"), other_photos) > 0.995
    assert result.plan_info.compute_capabilities == ("8.9",)


@pytest.mark.parametrize(
    "options", [{"target": "cpu"}, pytest.param({"target": "rtx", "compute_capability": "8.6"}, marks=needs_rtx)]
)
def test_fp8_is_refused_where_it_cannot_run(tiny, photos, options, tmp_path):
    with pytest.raises(VitDeployError, match=r"(?i)fp8"):
        export(tiny("vit"), tmp_path, precision="fp8", calibration=photos, **options)


def test_int8_for_the_cpu(tiny, photos, other_photos, tmp_path):
    result = export(
        tiny("vit"), tmp_path, precision="int8", target="cpu", calibration=photos, keep_float="blocks.1.mlp"
    )
    assert layers(result.onnx, "QuantizeLinear") == LINEARS[:6]
    assert result.quantization.kept_float == ("blocks.1.mlp.fc1", "blocks.1.mlp.fc2")
    assert embedding_cosine(result, tiny("vit"), other_photos) > 0.999

    with vit_deploy.load(result.onnx) as model:
        pixels = model.preprocess(sorted(other_photos.iterdir())[:4])
        np.testing.assert_allclose(model.run(pixels)["logits"][2:3], model.run(pixels[2:3])["logits"], atol=1e-5)
    with pytest.raises(BadInput, match="quantized for the CPU"):
        vit_deploy.build(result.onnx)


def with_weights(folder, change):
    source = FAMILIES["vit-headless"](folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return source


def fragile_layer(weights):
    """Half of the neurons are huge and cancel in pairs, so any rounding at blocks.1.mlp.fc2 drowns the rest."""
    weights["encoder.layer.1.intermediate.dense.bias"][:32] = 400
    fc2 = weights["encoder.layer.1.output.dense.weight"]
    fc2[:, 16:32] = -fc2[:, :16]


@pytest.mark.slow
def test_the_search_keeps_only_the_harmful_layer_and_per_block_finds_it(photos, tmp_path):
    source = with_weights(tmp_path / "source", fragile_layer)
    options = {"precision": "int8", "target": "cpu", "calibration": photos}
    assert export(source, tmp_path, **options).quantization.kept_float == ("blocks.1.mlp.fc2",)

    loose = export(source, tmp_path, **options, min_cosine=0.6)
    assert loose.quantization.kept_float == ()
    first, second = vit_deploy.verify(loose.onnx, per_block=True).blocks
    assert (first.block, first.compared, second.compared) == ("blocks.0", "all tokens", "class token")
    assert first.relative_error < 0.03 and second.relative_error > 0.1


def even_attention(weights):
    """With 257 tokens each gets half a step of 1/127."""
    weights["encoder.layer.0.attention.attention.query.weight"] *= 0.01


@needs_rtx
@pytest.mark.slow
def test_the_softmax_scale_is_calibrated_and_attention_can_stay_in_float(photos, tmp_path):
    source = with_weights(tmp_path / "source", even_attention)
    options = {"precision": "int8", "calibration": photos, "size": 128}
    result = export(source, tmp_path, **options)
    graph = nodes(result.onnx)
    softmax = next(node for node in graph if node.op_type == "Softmax")
    scale = next(constants(result.onnx)[node.input[1]] for node in graph if softmax.output[0] in node.input)
    assert numpy_helper.to_array(scale) < 0.51 / 127 and result.quantization.attention_blocks == (0,)
    assert export(source, tmp_path, attention="float", **options).layers.attention_precisions[ATTENTION] == "fp16"


def test_a_budget_that_needs_a_mostly_float_graph_recommends_float(tiny, photos, tmp_path):
    with pytest.raises(CheckFailed, match="Use a `precision` that is not quantized"):
        export(tiny("vit"), tmp_path, precision="int8", calibration=photos, min_cosine=0.9999999)
    assert not list(tmp_path.iterdir())


def dead_parts(weights):
    for name in ("intermediate.dense.weight", "intermediate.dense.bias", "attention.output.dense.weight"):
        weights[f"encoder.layer.0.{name}"].zero_()
    for name in ("layernorm_before.weight", "layernorm_before.bias"):
        weights[f"encoder.layer.1.{name}"][:8] = 0


@pytest.mark.slow
def test_dead_channels_and_zero_ranges_give_valid_scales(photos, tmp_path):
    result = export(with_weights(tmp_path / "source", dead_parts), tmp_path, precision="int8", calibration=photos)
    stored = constants(result.onnx)
    scales = [numpy_helper.to_array(stored[node.input[1]]) for node in nodes(result.onnx) if "Quantize" in node.name]
    assert len(scales) >= 8 and all((scale > 0).all() and np.isfinite(scale).all() for scale in scales)
    assert min(scales) >= 2**-14  # TensorRT multiplies by the reciprocal, in FP16
    assert set(result.quantization.kept_float) <= {BEHIND_FLOAT}


def fill(folder, make):
    folder.mkdir()
    for index in range(20):
        Image.fromarray(make(index)).save(folder / f"{index}.png")


def with_a_truncated_file(folder):
    broken = write_photos(folder, 20) / "photo007.png"
    broken.write_bytes(broken.read_bytes()[:500])


GRADIENT = np.add.outer(np.arange(64), np.arange(64)).astype(np.uint8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: None, "images"),
        (lambda folder: folder.mkdir(), "(?i)no images"),
        (lambda folder: write_photos(folder, 5), "holds 5 images; at least 16"),
        (lambda folder: fill(folder, lambda i: GRADIENT), "19 duplicate"),
        (lambda folder: fill(folder, lambda i: np.full((40, 40, 3), (10 * i, 0, 255), np.uint8)), "20 blank"),
        (
            lambda folder: fill(folder, lambda i: np.random.default_rng(i).integers(0, 256, (64, 64, 3), np.uint8)),
            "20 noise",
        ),
        (with_a_truncated_file, r"photo007\.png"),
    ],
    ids=["missing", "empty", "few", "identical", "blank", "noise", "unreadable"],
)
def test_unusable_calibration_images(tiny, make, message, tmp_path):
    make(tmp_path / "images")
    with pytest.raises(BadInput, match=message):
        export(tiny("vit"), tmp_path / "out", precision="int8", calibration=tmp_path / "images")
    assert not list((tmp_path / "out").glob("*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8", "calibration": None}, "Add `calibration`"),
        ({"precision": None}, "use `images`"),
        ({"precision": "fp32"}, "use `images`"),
        ({"calibration": None, "keep_float": "blocks.0"}, "use `keep_fp32`"),
        ({"precision": "int8", "keep_float": "blocks.7"}, "no layer matches"),
        ({"precision": "int8", "keep_float": "blocks"}, "nothing to quantize"),
    ],
)
def test_options_that_do_not_go_together(tiny, photos, options, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        export(tiny("vit"), tmp_path, **{"calibration": photos} | options)
