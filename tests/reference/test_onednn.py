from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

from vit_deploy.reference import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")

generator = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS = (torch.randn(shape, generator=generator) / 4 for shape in ((3, 70, 400), (400, 400), (400,)))
TAKEN = {
    "linear": lambda: F.linear(X, WEIGHT, BIAS),
    "traced": lambda: torch.ops.aten.linear.default(X, WEIGHT),
    "tokens first": lambda: F.linear(X.transpose(0, 1), WEIGHT.T, BIAS),
    "grid": lambda: F.linear(X.view(3, 7, 10, 400), WEIGHT[:390], BIAS[10:]),
    "product": lambda: X @ WEIGHT,
}
LEFT = {
    "few rows": lambda: F.linear(X[:, 0], WEIGHT, BIAS),
    "double": lambda: F.linear(X.double(), WEIGHT.double()),
    "one bias for all": lambda: F.linear(X, WEIGHT, BIAS[:1]),
    "batched": lambda: X @ WEIGHT.expand(3, -1, -1),
    "autocast": torch.autocast("cpu")(lambda: F.linear(X, WEIGHT, BIAS)),
    "gradients": torch.enable_grad()(lambda: F.linear(X, WEIGHT, BIAS)),
}


@pytest.mark.parametrize("case", [*TAKEN, *LEFT])
@torch.no_grad()
def test_products_keep_their_values_whichever_library_makes_them(case, monkeypatch):
    calls, linear, product = [], onednn._linear, (TAKEN | LEFT)[case]
    monkeypatch.setattr(onednn, "is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(onednn, "_linear", lambda *tensors: calls.append(case) or linear(*tensors))
    with onednn.fast_products():
        actual = product()
    torch.testing.assert_close(actual, product(), atol=2e-5, rtol=0)
    assert len(calls) == (case in TAKEN)


def test_other_cpus_keep_pytorchs_own_choice(monkeypatch):
    monkeypatch.setattr(onednn, "is_amd_with_avx512", lambda: False)
    assert isinstance(onednn.fast_products(), nullcontext)
