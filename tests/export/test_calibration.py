"""The parts of calibration, each against a plain computation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.export.test_graph import PIXELS, network_of
from vit_deploy.accuracy.check import in_torch
from vit_deploy.images import read_batch
from vit_deploy.quantize.balance import balance_gelu_output
from vit_deploy.quantize.calibration import calibrate, for_schedule, layer_sensitivities, quantized
from vit_deploy.quantize.correction import mean_errors
from vit_deploy.quantize.formats import CPU_INT8, FP8, INT8
from vit_deploy.quantize.linear import InputGrid, QuantizedLinear, Rounded, repeat_columns
from vit_deploy.quantize.rounding import round_weights
from vit_deploy.quantize.statistics import Statistics


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_neuron_copies_act_as_a_wider_integer_on_a_cpu():
    grid = InputGrid(scale=1 / 64, zero_code=-117, copies=(1, 1, 1, 2))
    codes, scale, bias = (
        torch.tensor([[3, -7], [50, 2], [-1, 9]], dtype=torch.int8),
        torch.tensor([0.5, 0.25]),
        randn(2),
    )
    x = torch.linspace(-0.17, 20, 1001)[:, None].expand(-1, 3) + 1e-4
    actual = QuantizedLinear(Rounded(CPU_INT8, grid, codes, scale, bias))(repeat_columns(x, grid.copies))
    widest = torch.tensor([1, 4, 2]) * 255 - 11
    expected = (torch.minimum((x * 64).round(), widest) / 64) @ (codes * scale) + bias
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_copies_that_are_lowered_ahead_of_gelu_reach_as_far_with_no_shift():
    rounded = Rounded(
        INT8, InputGrid(1 / 16, copies=(0, 0)), torch.ones(1, 1, dtype=torch.int8), torch.ones(1), torch.zeros(1)
    )
    x, layer = torch.linspace(-6, 23, 1001)[:, None], QuantizedLinear(rounded)
    activated = torch.nn.functional.gelu(x + rounded.source_bias(torch.zeros(1)))
    error = (layer(activated) - torch.nn.functional.gelu(x)).abs()
    assert layer.shift is None and error.max() < 0.17 + 1 / 16 and error[x < 5].max() <= 1 / 32


def test_the_bias_takes_back_an_error_that_every_image_shares(tiny, photos):
    network, paths = network_of(tiny("vit")), sorted(photos.iterdir())
    layer, offset = network.get_submodule("blocks.0.mlp.fc2"), randn(32)
    errors = mean_errors(network, {"blocks.0.mlp.fc2": lambda x: layer.forward(x) + offset}, paths[:4])
    torch.testing.assert_close(errors["blocks.0.mlp.fc2"], offset, atol=1e-4, rtol=0)


def gelu_statistics(x):
    seen = Statistics(x.shape[2], 8, x.device)
    seen.add(x, torch.full((*x.shape[:2], 8), 0.1))
    return seen


def test_outlier_neurons_get_copies_and_the_rest_a_fine_step():
    x = torch.nn.functional.gelu(randn(24, 50, 256))
    x[:, 0, 7] = 40
    grid = balance_gelu_output(randn(256, 8), gelu_statistics(x), CPU_INT8).grid
    assert grid.scale < 6 / 255 and len(grid.copies) == 32
    assert (grid.copies.count(7) + 1) * 255 * grid.scale > 40
    assert (-128 - grid.zero_code) * grid.scale == pytest.approx(-0.17, abs=grid.scale)

    grid = balance_gelu_output(randn(256, 8), gelu_statistics(x), INT8).grid
    assert grid.zero_code == 0 and 4 <= 127 * grid.scale < 6 and (grid.copies.count(7) + 1) * 127 * grid.scale > 40


def test_a_neuron_that_fires_for_one_image_is_not_clipped():
    """Late blocks have a neuron for each class, and most classes are missing from the calibration images."""
    x = torch.nn.functional.gelu(randn(24, 50, 256) - 4)
    for image in range(24):
        x[image, :, image] = 20
    assert balance_gelu_output(randn(256, 8), gelu_statistics(x), INT8).grid.scale * 127 > 19


@pytest.mark.parametrize("format", [INT8, CPU_INT8, FP8])
def test_compensated_rounding_beats_rounding_to_nearest(format):
    x, weight = randn(4000, 12) @ randn(12, 96, seed=1) + 0.3 * randn(4000, 96, seed=2), randn(96, 40, seed=3)
    scale = format.valid_scale(weight.abs().amax(0) / format.weight_limit)
    codes = round_weights(weight, scale, x[:2000].T.cov(), format)
    nearest = format.round_weights(weight / scale)
    ours, theirs = ((x[2000:] @ (rounded.float() * scale - weight)).norm() for rounded in (codes, nearest))
    assert ours < 0.6 * theirs and codes.float().abs().max() <= format.weight_limit


def test_scales_are_exact_in_fp16_and_never_too_small():
    wanted = torch.tensor([0, 1e-12, 3e-7, 0.0123, 1.0, 1000.3])
    scales = INT8.valid_scale(wanted)
    assert scales.half().float().equal(scales) and (scales >= wanted).all() and (scales > 0).all()
    assert (scales[3:] <= wanted[3:] * 1.001).all()


@pytest.mark.parametrize("family", ["vit", "dinov2-swiglu", "siglip"])
def test_smoothing_changes_no_float_answer_and_sensitivity_predicts_the_error(tiny, family, photos):
    network, paths = network_of(tiny(family)), sorted(photos.iterdir())
    before, offset = in_torch(network)(PIXELS)["embedding"], network.blocks[0].norm1.bias.clone()
    calibration = for_schedule(calibrate(network, paths, INT8), paths, ())
    network = calibration.network
    assert not network.blocks[0].norm1.bias.equal(offset)
    np.testing.assert_allclose(in_torch(network)(PIXELS)["embedding"], before, atol=1e-4)

    pixels = read_batch(paths, network.preprocessing)
    exact = in_torch(network)(pixels)
    predicted = sum(layer_sensitivities(calibration, paths).values())
    calibration = replace(calibration, partners={})  # so that every layer is in 8 bits
    rounded = in_torch(quantized(calibration, ()))(pixels)
    assert np.array_equal(in_torch(network)(pixels)["embedding"], exact["embedding"])  # the float network is untouched
    pairs = [
        (torch.from_numpy(rounded[n]).double(), torch.from_numpy(exact[n]).double()) for n in network.outputs.judged
    ]
    assert 0.5 < predicted / sum(float((1 - torch.cosine_similarity(*pair)).mean()) for pair in pairs) < 2
