import torch

from vit_deploy.artefact.spec import Outputs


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
