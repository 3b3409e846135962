import copy
from functools import partial

import numpy as np
import pytest
import torch

from tests.reference.tiny import randomise, run_transformers
from vit_deploy.accuracy.check import in_torch
from vit_deploy.artefact.spec import Outputs
from vit_deploy.images import read_batch
from vit_deploy.network.vit import Network
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export.outputs import outputs_for
from vit_deploy.pipeline.options import input_spec
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise


def random_pixels(checkpoint, batch=3):
    return torch.randn(batch, 3, *checkpoint.preprocessing.size, generator=torch.Generator().manual_seed(batch))


def run(checkpoint, pixel_values, token_block=None):
    arch = checkpoint.model.arch
    names = (*(["logits"] if arch.classes else []), "embedding", "tokens")
    return checkpoint.model(pixel_values, Outputs(names=names, judged=names, pool=arch.pool, token_block=token_block))


def assert_matches(checkpoint, expected, batch=3):
    """`expected` maps pixels to the source library's outputs; every output must be there, and within 1e-4."""
    pixel_values = random_pixels(checkpoint, batch)
    with torch.no_grad():
        wanted = {name: value for name, value in expected(pixel_values).items() if not name.startswith("block")}
    torch.testing.assert_close(run(checkpoint, pixel_values), wanted, atol=1e-4, rtol=0)


def network_for(checkpoint):
    outputs = outputs_for(checkpoint)
    return Network(checkpoint, input_spec(checkpoint.preprocessing, "uint8"), outputs)


def in_our_network(checkpoint, pixels):
    """The answers of what an export would trace."""
    return in_torch(network_for(checkpoint))(pixels)


@torch.no_grad()
def assert_network_matches(checkpoint, module):
    """`module` maps normalised pixels to a tensor, which is the first output, or to some outputs by name."""
    pixels = read_batch(PHOTOS, checkpoint.preprocessing)
    actual, expected = (
        in_our_network(checkpoint, pixels),
        module(normalise(torch.tensor(pixels), checkpoint.preprocessing)),
    )
    for name, values in ({next(iter(actual)): expected} if torch.is_tensor(expected) else expected).items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, rtol=1e-5, err_msg=name)


@pytest.fixture
def base(tiny):
    return tiny("vit").load_args["model"]


@pytest.fixture
def tuned(tiny):
    return randomise(copy.deepcopy(tiny("vit").model), seed=1)


def outputs_of(model, prefix=1):
    return partial(run_transformers, model, prefix)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def saved(folder, contents, name="tuned.pt", **options):
    torch.save(contents, folder / name, **options)
    return folder / name


def fine_tuned(model, **options):
    """A model with other weights for the same classes."""
    return load_checkpoint(model, class_names="model", **options)
