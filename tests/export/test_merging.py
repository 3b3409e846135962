import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_deploy
from tests.export.helpers import answers, cosines, export, needs_rtx, nodes
from tests.export.test_graph import network_of
from tests.reference.tiny import PATCH
from vit_deploy.accuracy.check import in_torch
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.network.merging import Merge, TokenWeights
from vit_deploy.network.schedule import resolve_schedule
from vit_deploy.pipeline.options import choose_outputs
from vit_deploy.spec import Architecture

B16 = Architecture(image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000)


def by_hand(x, weights, q, k, first, count, heads, by_class_token):
    """One image, with loops: a row of values, size and importance for each token that remains."""
    sizes = torch.ones(len(x)) if weights is None else weights[0]
    query = q[0] if by_class_token else sizes @ q / sizes.sum()
    scores = torch.einsum("hd,thd->ht", query.unflatten(0, (heads, -1)), k.unflatten(1, (heads, -1)))
    importance = (scores + sizes.log()).softmax(1).mean(0)
    if weights is not None:
        importance = (importance + weights[1]) / 2
    distance, patches = 1 - torch.corrcoef(x), range(first, len(x))

    def cost(token):
        greater = [distance[token, other] for other in patches if importance[other] > importance[token]]
        return importance[token] * min(greater, default=torch.inf)

    leaving = sorted(patches, key=cost)[:count]
    groups = {token: [token] for token in range(len(x)) if token not in leaving}
    for token in leaving:
        groups[min(set(patches) - set(leaving), key=lambda other: distance[token, other])].append(token)
    remaining = []
    for group in groups.values():
        shares = torch.nn.functional.normalize((sizes * importance)[group].sqrt(), p=1, dim=0)
        value = torch.nn.functional.normalize(shares @ x[group], dim=0) * (shares @ x[group].norm(dim=1))
        remaining.append(torch.cat([value, sizes[group].sum()[None], importance[group].sum()[None]]))
    return torch.stack(remaining)


def merge_of(first, count, by_class_token):
    arch = Architecture(image_size=(8, 8), patch_size=1, width=16, depth=1, heads=2, mlp_width=1, prefix_tokens=first)
    return Merge(arch, count, by_class_token=by_class_token)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(first=st.integers(0, 5), patches=st.integers(2, 17), share=st.floats(0, 1), seed=st.integers(0, 999))
def test_merging_equals_a_loop_and_spares_the_prefix(first, patches, share, seed):
    generator = torch.Generator().manual_seed(seed)
    x, q, k = torch.randn(3, 2, first + patches, 16, generator=generator)
    sizes = torch.randint(1, 5, (2, first + patches, 1), generator=generator).float()
    weights = TokenWeights(sizes, torch.rand(sizes.shape, generator=generator) / patches) if seed % 3 else None
    count, by_class_token = max(1, round(share * (patches // 2))), first > 0 and seed % 2 == 0
    merged, new_tally = merge_of(first, count, by_class_token)(x, weights, q, k)
    assert merged[:, :first].equal(x[:, :first])
    for image, actual in enumerate(torch.cat([merged, *new_tally], dim=2)):
        own = weights and [part[image, :, 0] for part in weights]
        expected = by_hand(x[image], own, q[image], k[image], first, count, 2, by_class_token)
        torch.testing.assert_close(actual[actual[:, 0].argsort()], expected[expected[:, 0].argsort()])


@pytest.mark.parametrize(
    ("value_scale", "score_scale"),
    [(0, 1), (1e6, 1), (1, 0), (1, 1e4)],
    ids=["zero tokens", "huge tokens", "even attention", "attention that underflows"],
)
def test_extremes_lose_no_patch_and_stay_finite(value_scale, score_scale):
    x, q, k = torch.randn(3, 2, 3 + 16, 16, generator=torch.Generator().manual_seed(0))
    x = merged = x * value_scale
    weights = None
    for count in (8, 4, 2, 1):
        tokens = merged.shape[1]
        merged, weights = merge_of(3, count, True)(merged, weights, q[:, :tokens] * score_scale, k[:, :tokens])
    assert merged.isfinite().all() and merged[:, :3].equal(x[:, :3])
    assert weights.sizes[..., 0].tolist() == [[1, 1, 1, 16]] * 2


@pytest.mark.parametrize("family", ["vit", "siglip", "timm-average"])
def test_merging_identical_tokens_changes_nothing(tiny, family):
    """Only if attention and pooling count a merged token for all that it stands for."""
    network = network_of(tiny(family))
    table, first = network.patch_embed.table, network.arch.prefix_tokens
    table[:, first:] = table[:, first : first + 1].clone()
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    pixels[:, :16] = 200
    exact = in_torch(network)(pixels)["embedding"]
    network = network.merged((4,))
    np.testing.assert_allclose(in_torch(network)(pixels)["embedding"], exact, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("vit", {"precision": "fp32"}),
        ("dinov2-registers", {"precision": "fp16"}),
        ("siglip", {"precision": "fp16"}),
        ("siglip", {"precision": "int8", "target": "cpu"}),
        pytest.param("vit", {"precision": "int8"}, marks=needs_rtx),
        pytest.param("vit", {"precision": "fp8", "compute_capability": "8.9"}, marks=needs_rtx),
    ],
)
def test_merging_composes_with_each_precision(tiny, family, options, photos, other_photos, tmp_path):
    images = {"calibration" if options["precision"] in ("int8", "fp8") else "images": photos}
    result = export(tiny(family), tmp_path, merge_tokens=2, min_cosine=0.9, **options, **images)
    assert result.merge_schedule == ((2,) if family == "vit" else (2, 2)) and result.simplified
    assert not {"Shape", "NonZero"} & {node.op_type for node in nodes(result.onnx)}
    files = sorted(other_photos.iterdir())
    actual, expected = answers(result.onnx, tiny(family), files)
    assert 0.95 < cosines(actual["embedding"], expected["embedding"]).mean() < 0.999999
    with vit_deploy.load(result.onnx, backend="cpu") as model:
        np.testing.assert_allclose(
            np.concatenate([model.embed(file) for file in files]), actual["embedding"], atol=5e-3
        )
        if options["precision"] == "fp32":
            in_pytorch = in_torch(network_of(tiny(family), (2,)))(model.preprocess(files))
            np.testing.assert_allclose(actual["embedding"], in_pytorch["embedding"], atol=1e-4)


def test_too_much_merging_fails_the_gate(tiny, tmp_path):
    with pytest.raises(CheckFailed, match="less `merge_tokens`"):
        export(tiny("vit"), tmp_path, merge_tokens=8, min_cosine=0.9999)


@pytest.mark.parametrize(
    ("counts", "schedule"),
    [
        ([0], ()),
        ([8], (8,) * 11),
        ([40], (40, 40, 40, 38, 19, 9, 5, 2, 1, 1, 0)),
        ([0, 98], (0, 98, *[0] * 9)),
        ([4] * 12, (4,) * 11),
    ],
)
def test_schedules(counts, schedule):
    assert resolve_schedule(B16, choose_outputs(B16), counts) == schedule


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge_tokens": 2, "outputs": "tokens"}, "cannot go with the tokens output"),
        ({"merge_tokens": "9,0"}, "at most half, 8"),
        ({"merge_tokens": [1, 1, 1]}, "lists 3 blocks"),
        ({"merge_tokens": "0,2"}, "would merge nothing"),
        ({"merge_tokens": "-1"}, "whole numbers"),
        ({"merge_tokens": 0.5}, "whole numbers"),
    ],
)
def test_impossible_schedules(tiny, options, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        export(tiny("vit"), tmp_path, **options)


@needs_rtx
def test_more_tokens_than_tensorrt_can_rank(tiny, tmp_path):
    options = {"merge_tokens": 4, "max_batch": 1}
    with pytest.raises(BadInput, match=r"3,841 tokens.*3,840 at most"):
        export(tiny("dinov2"), tmp_path, size=(60 * PATCH, 64 * PATCH), **options)
    assert export(tiny("dinov2"), tmp_path, size=(11 * PATCH, 349 * PATCH), **options).plan.exists()  # exactly 3,840
