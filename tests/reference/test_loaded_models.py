"""Models that are in memory already, and the device that runs them."""

import torch

from tests.reference.conftest import assert_matches, assert_network_matches, outputs_of
from vit_deploy.reference.checkpoint import torch_device
from vit_deploy.reference.loading import load_checkpoint


def test_wrapped_and_half_precision_loaded_models(tuned):
    half = torch.nn.DataParallel(tuned.bfloat16())
    checkpoint = load_checkpoint(half)
    assert next(half.parameters()).dtype == torch.bfloat16
    assert_matches(checkpoint, outputs_of(tuned.float()))


def test_a_loaded_model_with_replaced_layers(tuned):
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    tuned.classifier = torch.nn.Identity()
    assert load_checkpoint(tuned).model.head is None
    tuned.vit.layers[0].mlp.activation_fn = Doubled()
    assert_network_matches(load_checkpoint(tuned), lambda pixels: {"embedding": tuned(pixels).logits})


def test_a_gpu_that_pytorch_has_no_kernels_for_is_named_and_left(monkeypatch, notes):
    def no_kernel(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert torch_device.__wrapped__().type == "cpu" and "no kernel image" in notes[0]
