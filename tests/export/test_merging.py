import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_deploy
from tests.export.helpers import answers, cosines, export, needs_rtx, nodes
from tests.export.test_graph import network_of
from tests.reference.tiny import PATCH, randomise
from vit_deploy.accuracy.check import in_torch
from vit_deploy.artefact.spec import Architecture
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.network.ends import Unmerge
from vit_deploy.network.layers import TokenState
from vit_deploy.network.merging import Merge
from vit_deploy.network.planner import Planner
from vit_deploy.network.schedule import resolve_schedule
from vit_deploy.pipeline.export.outputs import choose_outputs
from vit_deploy.reference.vit import Block

B16 = Architecture(image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000)


def by_hand(x, sizes, scores, first, count):
    """One image, with loops: a row of values and size for each token that remains."""
    importance, likeness, patches = scores.exp() * sizes, torch.corrcoef(x), range(first, len(x))

    def cost(token):
        greater = [1 - likeness[token, other] for other in patches if importance[other] > importance[token]]
        return importance[token] * min(greater, default=torch.inf)

    leaving = sorted(patches, key=cost)[:count]
    belongs = {token: torch.eye(len(x))[token] for token in range(len(x)) if token not in leaving}
    hosts = [token for token in belongs if token >= first]
    for token in leaving:
        for host, share in zip(hosts, (128 * likeness[hosts, token]).softmax(0), strict=True):
            belongs[host][token] = share
    remaining = []
    for host, members in belongs.items():
        weights = torch.nn.functional.normalize(members * sizes * (scores / 2).exp(), p=1, dim=0)
        lengthened = weights @ x / (weights @ likeness[host]).clamp(min=0.25) ** 0.7
        remaining.append(torch.cat([lengthened, (members @ sizes)[None]]))
    return torch.stack(remaining)


def merge_of(first, count, by_class_token, score_scale=1):
    arch = Architecture(image_size=(8, 8), patch_size=1, width=16, depth=1, heads=2, mlp_width=1, prefix_tokens=first)
    block = randomise(Block(arch)).requires_grad_(False)
    block.attn.qkv.weight[:16] *= score_scale
    block.attn.qkv.bias[:16] *= score_scale
    return block, Merge(block, arch, count, by_class_token=by_class_token)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(first=st.integers(0, 5), patches=st.integers(2, 17), share=st.floats(0, 1), seed=st.integers(0, 999))
def test_merging_equals_a_loop_and_spares_the_prefix(first, patches, share, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, first + patches, 16, generator=generator)
    x -= x.mean(-1, keepdim=True)  # as in trained models, to a good approximation
    sizes = torch.randint(1, 5, (2, first + patches, 1), generator=generator).float() if seed % 3 else None
    count, by_class_token = max(1, round(share * (patches // 2))), first > 0 and seed % 2 == 0
    block, merge = merge_of(first, count, by_class_token)
    merged, (new_sizes, *_) = merge(x, TokenState(sizes))
    torch.testing.assert_close(merged[:, :first], x[:, :first])
    for image, actual in enumerate(torch.cat([merged, new_sizes], dim=2)):
        own = torch.ones(first + patches) if sizes is None else sizes[image, :, 0]
        q, k, _ = block.attn.qkv(block.norm1(x[image])).chunk(3, dim=1)
        scores = k @ (q[0] if by_class_token else own @ q / own.sum()) / 8**0.5 / 2  # the mean over two heads
        expected = by_hand(x[image], own, scores, first, count)
        in_order = (rows[rows[:, 0].argsort()] for rows in (actual, expected))
        torch.testing.assert_close(*in_order, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("value_scale", "score_scale"),
    [(0, 1), (1e6, 1), (1, 0), (1, 1e4)],
    ids=["zero tokens", "huge tokens", "even attention", "attention that underflows"],
)
def test_extremes_lose_no_patch_and_stay_finite(value_scale, score_scale):
    x = merged = torch.randn(2, 3 + 16, 16, generator=torch.Generator().manual_seed(0)) * value_scale
    sizes = None
    for count in (8, 4, 2, 1):
        merged, (sizes, *_) = merge_of(3, count, True, score_scale)[1](merged, TokenState(sizes))
    assert merged.isfinite().all()
    torch.testing.assert_close(merged[:, :3], x[:, :3])
    torch.testing.assert_close(sizes[..., 0], torch.tensor([[1.0, 1, 1, 16]] * 2))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(price=st.floats(0.001, 1), seed=st.integers(0, 999))
def test_a_gpu_merges_at_few_points_to_multiples_of_8(price, seed):
    outputs, sensitivities = choose_outputs(B16), np.random.default_rng(seed).lognormal(-np.arange(11) / 2 - 3)
    planner = Planner(B16, outputs, sensitivities, TARGETS["rtx"].merging)
    schedule = planner.schedule(price)
    left = [B16.tokens - sum(schedule[: block + 1]) for block, count in enumerate(schedule) if count]
    assert len(left) <= 4 and not any(tokens % 8 for tokens in left)
    assert resolve_schedule(B16, outputs, schedule) == schedule


def test_the_planner_avoids_the_blocks_that_bear_merging_badly():
    def first_point(sensitivities):
        schedule = Planner(B16, choose_outputs(B16), sensitivities, TARGETS["rtx"].merging).schedule(0.05)
        return next(block for block, count in enumerate(schedule) if count)

    assert (first_point([0.01] * 11), first_point([10] * 6 + [0.01] * 5)) == (0, 6)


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
        ("timm-perception", {"precision": "fp16"}),
        ("aimv2", {"precision": "int8", "target": "cpu"}),
        pytest.param("dinov3", {"precision": "int8"}, marks=needs_rtx),
        pytest.param("timm-eva02-clip", {"precision": "fp8", "compute_capability": "8.9"}, marks=needs_rtx),
    ],
)
@pytest.mark.slow(after=1)
def test_merging_composes_with_each_precision(tiny, family, options, photos, other_photos, tmp_path):
    images = {"calibration" if options["precision"] in ("int8", "fp8") else "images": photos}
    result = export(tiny(family), tmp_path, merge_tokens=2, min_cosine=0.9, **options, **images)
    assert (
        result.merge_schedule == ((2,) if family in ("vit", "dinov3", "timm-eva02-clip") else (2, 2))
        and result.simplified
    )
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


def test_no_weight_in_a_merge_is_subnormal():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 65, 3, generator=generator) @ torch.randn(3, 16, generator=generator)
    merge, seen = merge_of(1, 32, True)[1], []
    merge.blend.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    merge(x, TokenState())
    assert seen[0][seen[0] > 0].min() > torch.finfo(torch.float32).tiny


def test_a_merged_token_keeps_its_place_and_remembers_who_joined_it():
    x = torch.randn(2, 1 + 16, 16, generator=torch.Generator().manual_seed(0))
    x[:, 9:] = x[:, 1:9] + 1e-3 * x[:, 9:]  # in pairs, eight apart
    merge = merge_of(1, 8, True)[1]
    merge.reversible = True
    merged, state = merge(x, TokenState(rotary=(torch.arange(17.0)[None, :, None],)))
    torch.testing.assert_close(merged, x.gather(1, state.rotary[0].long().expand(-1, -1, 16)), atol=0.01, rtol=0)
    torch.testing.assert_close(Unmerge()(merged, state.assignment, 17), x, atol=0.01, rtol=0)


@pytest.mark.slow
def test_too_much_merging_fails_the_gate(tiny, other_photos, tmp_path):
    with pytest.raises(CheckFailed, match="less `merge_tokens`"):
        export(tiny("vit"), tmp_path, merge_tokens=8, min_cosine=0.9999, images=other_photos)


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
@pytest.mark.slow
def test_more_tokens_than_tensorrt_can_rank(tiny, tmp_path):
    options = {"merge_tokens": 4, "max_batch": 1}
    with pytest.raises(BadInput, match=r"3,841 tokens.*3,840 at most"):
        export(tiny("dinov2"), tmp_path, size=(60 * PATCH, 64 * PATCH), **options)
