"""Options in the forms in which reports print them and other libraries return them."""

import numpy as np
import pytest

from vit_deploy.engine.builder import batch_profile
from vit_deploy.pipeline.options import compute_capabilities, select_layers


def test_a_range_of_layers():
    layers = [f"blocks.{index}.{name}" for index in range(24) for name in ("norm1", "mlp.fc1")]
    assert select_layers("", ["blocks.[9-11].mlp"], layers) == {f"blocks.{index}.mlp.fc1" for index in (9, 10, 11)}
    assert len(select_layers("", ["blocks.[0-23]"], layers)) == 48


@pytest.mark.parametrize(
    ("given", "expected"),
    [(89, ["89"]), (8.9, ["8.9"]), ((8, 9), ["8.9"]), ((89, 120), ["89", "120"]), ([8.9, "12.0"], ["8.9", "12.0"])],
)
def test_a_compute_capability(given, expected):
    assert compute_capabilities(given) == expected


def test_numpys_whole_numbers():
    profile = batch_profile(np.int64(16), np.int32(2))
    assert (profile.max, profile.opt, type(profile.max)) == (16, 2, int)
