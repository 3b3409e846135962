"""Exports that take a range of sizes, held to their libraries at sizes that the export never chose."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vit_deploy
from tests.reference.tiny import FAMILIES, randomise
from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.ranges import misses_in_range, range_probes
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.artefact.outputs import Decoding, OutputSpec
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.spec import FREE, Preprocessing, SizeRange
from vit_deploy.engine.shapes import profile_shapes
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.images import read_batch
from vit_deploy.images.sizes import corners
from vit_deploy.network.fusion import block_obstacles
from vit_deploy.network.vit import Network
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export.outputs import outputs_for
from vit_deploy.pipeline.export.prepare import default_batch
from vit_deploy.pipeline.options import input_spec
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.runtime import selfcheck
from vit_deploy.sources.pixels import normalise
from vit_deploy.sources.sizes import proof_sizes, traced_size, unseen_sizes

SMALL = (16, 16), (64, 64)
PLAIN = {"mean": 0.5, "std": 0.5}


def ranged(smallest, largest, typical, multiple=1):
    sizes = SizeRange(smallest=(smallest,) * 2, largest=(largest,) * 2, multiple=multiple)
    return Preprocessing(size=(typical,) * 2, resize_to=(typical,) * 2, mean=(0,) * 3, std=(1,) * 3, sizes=sizes)


def photographs(preprocessing, size):
    """Two of them, as pixels and as the source takes them."""
    pixels = read_batch(PHOTOS[:2], preprocessing.at(size))
    return pixels, normalise(torch.from_numpy(pixels), preprocessing)


def network_of(checkpoint, *outputs):
    return Network(checkpoint, input_spec(checkpoint.preprocessing, "uint8"), outputs_for(checkpoint, outputs))


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return FAMILIES["dinov2-registers"](tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="module")
def checkpoint(dinov2):
    return load_checkpoint(**dinov2.load_args, sizes=SMALL)


@pytest.fixture(scope="module")
def exported(dinov2, tmp_path_factory):
    options = {"size": "16..64", "target": "cpu", "precision": "fp16", "outputs": "logits,tokens"}
    return vit_deploy.export(**dinov2.load_args, out=tmp_path_factory.mktemp("range") / "vit", **options)


def test_one_graph_gives_the_librarys_tokens_at_every_size(dinov2, exported):
    with vit_deploy.load(exported.onnx) as model:
        assert model.manifest.specs["tokens"].shape == (FREE, 32)
        for size in [(height, width) for height in range(16, 65, 8) for width in range(16, 65, 8)]:
            pixels, pixel_values = photographs(model.manifest.preprocessing, size)
            expected = dinov2.expected(pixel_values)["tokens"].numpy()
            assert relative_errors(model.run(pixels)["tokens"], expected).max() < 5e-3, size


def test_the_range_is_proved_at_its_corners_with_and_without_rounding(exported):
    assert [parity.simulated_fp16 for parity in exported.parity][-1]
    for parity in exported.parity:
        assert set(corners(exported.preprocessing.sizes)) < set(parity.sizes)


def test_verify_passes_and_compares_the_blocks(exported):
    result = vit_deploy.verify(exported.onnx, per_block=True)
    assert result.failures == () and [block.mean_cosine > 0.999 for block in result.blocks] == [True, True]


@pytest.mark.parametrize("brief", [True, False])
def test_the_self_check_notices_a_fault_at_its_second_size(exported, tmp_path, brief):
    graph = shutil.copytree(exported.onnx.parent, tmp_path / "copy") / exported.onnx.name
    manifest = read_manifest(graph)
    stored = manifest.self_check
    rows = np.frombuffer(stored.outputs["tokens"], "<f4").reshape(len(stored.sizes), -1).copy()
    rows[len(PHOTOS)] *= -1
    write_manifest(
        graph, replace(manifest, self_check=replace(stored, outputs=stored.outputs | {"tokens": rows.tobytes()}))
    )
    size = "at {}x{}".format(*stored.sizes[len(PHOTOS)])
    with vit_deploy.load(graph, check=False) as model, pytest.raises(CheckFailed, match=size):
        selfcheck.check(model, brief=brief)


def test_the_self_check_of_a_detector_ignores_the_order_of_its_queries():
    specs = {
        "logits": OutputSpec(name="logits", shape=(30, 4), kind="detr-sigmoid", decoding=Decoding(paired="boxes")),
        "boxes": OutputSpec(name="boxes", shape=(30, 4), kind="raw"),
    }
    chance = np.random.default_rng(0)
    outputs, order = {name: chance.normal(size=(1, 30, 4)).astype("f") for name in specs}, chance.permutation(30)
    shuffled = {name: values[:, order] for name, values in outputs.items()}
    assert selfcheck.record_each([shuffled], 0.1, specs, ()) == selfcheck.record_each([outputs], 0.1, specs, ())
    assert selfcheck.errors_by_output(specs, outputs | {"boxes": outputs["boxes"] + 1}, outputs)["boxes"] > 0.5


@pytest.mark.parametrize("size", [(16, 64), (64, 16), (64, 64)])
def test_a_fault_at_one_corner_fails_the_proof(checkpoint, size):
    network = network_of(checkpoint, "tokens")
    check = AccuracyCheck(checkpoint, network.input, network.outputs, ImageSet.of(None))
    probes, right = range_probes(check, 4, on_gpu=False), in_torch(network)

    def wrong(batch):
        return {"tokens": np.roll(right(batch)["tokens"], int(batch.shape[1:3] == size), axis=1)}

    assert misses_in_range(right, check, probes, 0.99999) == []
    assert misses_in_range(wrong, check, probes, 0.999)[0].startswith("at {}x{}, tokens".format(*size))


def test_a_divided_stream_keeps_its_positions(checkpoint):
    network, (pixels, _) = network_of(checkpoint, "tokens"), photographs(checkpoint.preprocessing, (24, 56))
    divided, plain = (in_torch(each)(pixels)["tokens"] for each in (network.with_stream_divided(4), network))
    assert relative_errors(divided, plain).max() < 1e-5


class Pooling(nn.Module):
    """Its `between` is given the image, and the features that are pooled."""

    def __init__(self, between):
        super().__init__()
        self.patches, self.head, self.between = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 20), between

    def forward(self, images):
        return {"logits": self.head(self.between(images, self.patches(images)).mean((2, 3)))}


def opened(between):
    return load_checkpoint(randomise(Pooling(between)), sizes=((32, 32), (256, 256)), preprocessing=PLAIN)


def test_len_and_int_freeze_neither_the_batch_nor_the_size(tmp_path):
    def resized(images, x):
        x = x.flatten(1).reshape(len(images), 16, x.shape[2], x.shape[3])
        x = x * torch.linspace(0.5, x.shape[3] - 0.5, x.shape[3]) / torch.as_tensor([x.shape[2], x.shape[3]]).sum()
        x = F.pad(x, (0, -x.shape[3] % 5, 0, -(-x.shape[2] // 3) * 3 - x.shape[2]), value=1)
        return F.interpolate(x, (int(x.shape[2] * 2), int(x.shape[3] * 1.5)), mode="bilinear").square()

    module = randomise(Pooling(resized))
    result = vit_deploy.export(module, tmp_path / "net", target="cpu", size="32..256", preprocessing=PLAIN)
    pixels, pixel_values = photographs(result.preprocessing, (64, 224))
    with vit_deploy.load(result.onnx) as model:
        assert relative_errors(model.run(pixels)["logits"], module(pixel_values)["logits"].detach()).max() < 1e-5
    assert not {"len", "int", "float"} & globals().keys()


@pytest.mark.parametrize(
    ("between", "complaint"),
    [
        (lambda images, x: x * 2 if images.shape[2] == 192 else x, "another path through its code at 192x"),
        (lambda images, x: x * 2 if images.shape[2] == images.shape[3] else x, "another path through its code"),
        (lambda images, x: sum(x[:, :, [row]] for row in range(x.shape[2])), "another path through its code"),
        (lambda images, x: x + torch.ones(12, 12), "cannot run at"),
    ],
)
def test_a_model_that_froze_is_refused(between, complaint):
    with pytest.raises(BadInput, match=f"(?s){complaint}.*Give `size` one size"):
        opened(between)


def test_merging_needs_one_size(dinov2, tmp_path):
    with pytest.raises(BadInput, match="needs one size"):
        vit_deploy.export(**dinov2.load_args, out=tmp_path / "vit", size="16..64", target="cpu", merge_tokens=2)


def test_8_bit_attention_must_fit_the_largest_size(checkpoint):
    arch, outputs = replace(checkpoint.model.arch, head_size=64), outputs_for(checkpoint, ["tokens"])
    fitting, too_large = (
        block_obstacles(arch, outputs, (), PRECISIONS["int8"], ranged(112, largest, 128, 8).sizes)
        for largest in (160, 256)
    )
    assert not any(fitting.values()) and "not 1028" in too_large[0]


@pytest.mark.parametrize("preprocessing", [ranged(224, 896, 448, 14), ranged(167, 1336, 800)])
def test_the_proof_has_sizes_of_both_orientations_that_tracing_never_saw(preprocessing):
    (wide, tall), traced = unseen_sizes(preprocessing), traced_size(preprocessing)
    assert wide[0] < wide[1] and tall[0] > tall[1] and traced[0] != traced[1]
    assert not {*wide, *tall} & {*traced} and all(map(preprocessing.sizes.holds, proof_sizes(preprocessing)))


def test_the_profile_spans_the_range():
    shapes = profile_shapes((FREE, FREE, 3), ranged(224, 896, 448, 14))
    assert shapes == [(224, 224, 3), (448, 448, 3), (896, 896, 3)]


@pytest.mark.parametrize(("largest", "batch"), [(518, 32), (640, 16), (896, 8), (1336, 4), (5000, 1)])
def test_the_default_batch_falls_as_images_grow(largest, batch):
    found = default_batch(ranged(224, largest, 224))
    assert (found.max, found.opt) == (batch, min(batch, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["vit", "deit-distilled", "clip", "siglip", "aimv2", "dinov3", "timm", "timm-eva02", "timm-dinov3", "torchvision"],
)
def test_each_family_keeps_its_librarys_positions(family, tmp_path):
    arguments = FAMILIES[family](tmp_path).load_args
    found = load_checkpoint(**arguments, sizes=SMALL)
    assert found.found.has_ends and not found.found.capture.has_free_sides
    for size in (16, 64), (56, 24):  # the first has as many patches as the stored table
        (pixels, pixel_values), alone = photographs(found.preprocessing, size), load_checkpoint(**arguments, size=size)
        expected = alone.source.module(pixel_values)["tokens"].detach().numpy()
        assert relative_errors(in_torch(network_of(found, "tokens"))(pixels)["tokens"], expected).max() < 1e-4


@pytest.mark.slow
def test_bench_times_the_size_that_it_is_given(exported):
    result = vit_deploy.bench(exported.onnx, size="24x48", batch=2, images=PHOTOS[0].parent)
    assert result.size == (24, 48) and result.pytorch and result.from_files
    with pytest.raises(BadInput, match="the model takes sizes from 16x16"):
        vit_deploy.bench(exported.onnx, size=128)


@pytest.mark.slow
def test_tune_leaves_merging_out_and_keeps_the_range(dinov2, photos, tmp_path):
    vit_deploy.tune(**dinov2.load_args, out=tmp_path / "vit", size="16..64", target="cpu", images=photos)
    manifest = read_manifest(tmp_path / "vit.onnx")
    assert manifest.preprocessing.sizes and not manifest.merge_schedule


@pytest.mark.slow
def test_tensorrt_fuses_attention_over_a_range_in_int8(dinov2, photos, tmp_path):
    options = {"size": "16..64", "target": "rtx", "precision": "int8", "calibration": photos, "outputs": "tokens"}
    result = vit_deploy.export(**dinov2.load_args, out=tmp_path / "vit", **options)
    assert result.layers.fused_blocks == (0, 1) and "int8" in result.layers.linear_precisions.values()
    assert vit_deploy.build(result.onnx, out=tmp_path / "again", target="rtx").layers.fused_blocks == (0, 1)
