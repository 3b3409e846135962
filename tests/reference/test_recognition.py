"""Blocks are known by what they compute: read exactly, or not recognised, and never misread."""

import random

import numpy as np
import pytest
import timm
import transformers
from torch import nn
from torch.export import ExportedProgram

from tests.reference.conftest import assert_network_matches, network_for
from tests.reference.homemade import ACTIVATIONS, HOMEMADE, PREPROCESSING, Around, Block, on_transformer_encoder
from tests.reference.tiny import DEPTH, HEADS, PATCH, SIZE, WIDTH, randomise
from vit_deploy.accuracy.check import in_torch
from vit_deploy.artefact.metrics import cosines
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.quantize.calibration import calibrate, for_schedule, quantized
from vit_deploy.quantize.formats import INT8
from vit_deploy.reference.loading import load_checkpoint

TOWERS = {
    "IJepaModel": ("IJepaConfig", {}),
    "ViTMSNModel": ("ViTMSNConfig", {}),
    "BlipVisionModel": ("BlipVisionConfig", {}),
    "InternVLVisionModel": ("InternVLVisionConfig", {"image_size": [SIZE] * 2, "patch_size": [PATCH] * 2}),
}
PLANTED = ["damped stream", "unit queries", "other head's values", "position bias", "causal", "clamped activation"]


def assert_takes_8_bits_and_merging(checkpoint):
    pixels = read_batch(PHOTOS, checkpoint.preprocessing)
    expected = in_torch(network_for(checkpoint))(pixels)
    network = quantized(for_schedule(calibrate(network_for(checkpoint), PHOTOS, INT8), PHOTOS, (2, 0)), ())
    for name, actual in in_torch(network)(pixels).items():
        assert cosines(actual, expected[name]).mean() > 0.95 and not np.allclose(actual, expected[name], atol=1e-4)


@pytest.mark.parametrize("kind", HOMEMADE)
@pytest.mark.slow(after=2)
def test_a_vit_that_someone_wrote_themselves(kind):
    module = randomise(HOMEMADE[kind]())
    checkpoint = load_checkpoint(module, preprocessing=PREPROCESSING)
    assert checkpoint.model.arch.depth == DEPTH, checkpoint.found.obstacle
    assert_network_matches(checkpoint, module)
    assert_takes_8_bits_and_merging(checkpoint)


@pytest.mark.parametrize("kind", TOWERS)
def test_a_tower_that_no_code_names(kind):
    config, settings = TOWERS[kind]
    shape = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS, "intermediate_size": 64}
    config = getattr(transformers, config)(**{"image_size": SIZE, "patch_size": PATCH} | shape | settings)
    module = randomise(getattr(transformers, kind)(config))
    checkpoint = load_checkpoint(module, preprocessing=PREPROCESSING)
    assert checkpoint.model.arch.depth == DEPTH, checkpoint.found.obstacle

    def embedding(pixels):
        result = module(pixels)
        usual = result.last_hidden_state.mean(1) if kind == "IJepaModel" else result.last_hidden_state[:, 0]
        return {"embedding": usual if result.get("pooler_output") is None else result.pooler_output}

    assert_network_matches(checkpoint, embedding)
    assert_takes_8_bits_and_merging(checkpoint)


def test_a_post_norm_vit_is_traced_whole_and_the_export_says_why(notes):
    module = randomise(on_transformer_encoder(norm_first=False))
    assert_network_matches(load_checkpoint(module, preprocessing=PREPROCESSING), module)
    assert sum("traced whole, because" in note and "no token merging" in note for note in notes) == 1


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow(after=8)
def test_random_blocks_are_read_exactly_or_not_at_all(seed):
    chance = random.Random(seed)
    options = {
        "spelling": chance.choice(["softmax", "einsum", "fused"]),
        "packing": chance.choice(["fused", "by head", "apart"]),
        "activation": chance.choice(list(ACTIVATIONS)),
        **{name: chance.random() < 0.5 for name in ("bias", "gated", "scaled", "rms")},
    }
    options["gated"] &= options["activation"] != "quick_gelu"
    planted = PLANTED[seed // 2 % len(PLANTED)] if seed % 2 else None
    module = randomise(Around(nn.Sequential(Block(**options), Block(**options, planted=planted))), seed)
    checkpoint = load_checkpoint(module, preprocessing=PREPROCESSING)
    assert (checkpoint.model.arch.depth == DEPTH) == (planted is None), (options, planted, checkpoint.found.obstacle)
    assert_network_matches(checkpoint, module)


def test_rotary_positions_at_a_real_head_size():
    """With many frequencies, a wrong guess at their layout once gave a base that overflowed."""
    checkpoint = load_checkpoint(randomise(timm.create_model("eva02_tiny_patch14_224", depth=1)))
    assert checkpoint.model.arch.rotary.base == 10_000


@pytest.mark.parametrize("in_place", [False, True])
def test_only_a_mask_that_is_changed_in_place_costs_a_second_trace(in_place, monkeypatch):
    class Masked(nn.Module):
        def forward(self, x):
            mask = same = x > 0
            if in_place:
                mask &= x < 0.5
            else:
                mask = mask & (x < 0.5)
            return x * mask + x * same

    traces, rewrite = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(ExportedProgram, "run_decompositions", lambda *given: traces.append(1) or rewrite(*given))
    module = randomise(Around(nn.Sequential(Masked(), nn.Flatten(), nn.Unflatten(1, (-1, WIDTH)))))
    assert_network_matches(load_checkpoint(module, preprocessing=PREPROCESSING), module)
    assert len(traces) == in_place
