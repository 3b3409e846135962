"""Models for six bands and for 12-bit grey, from the export to the server, against their own modules."""

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import vit_deploy
from tests.docs.test_guides import free_port, serving
from tests.reference.tiny import randomise
from vit_deploy.photos import PHOTOS

WHITE = 4095


def write_images(folder, channels):
    """Returns each file with its values. They use all 12 bits, so rounding to 8 would show."""
    rng, written = np.random.default_rng(0), {}
    folder.mkdir()
    for index, photo in enumerate(PHOTOS):
        colours = np.asarray(Image.open(photo).convert("RGB").resize((50, 41)), np.uint16)
        bands = np.concatenate([colours, colours[::-1]], 2)[..., :channels]
        values = bands * 16 + rng.integers(0, 16, bands.shape, np.uint16)
        if channels == 1:
            Image.fromarray(values[..., 0]).save(path := folder / f"{index}.png")
        else:
            tifffile.imwrite(path := folder / f"{index}.tif", values, photometric="minisblack", planarconfig="contig")
        written[path] = values
    return written


@pytest.mark.parametrize("channels", [6, 1])
@pytest.mark.slow(after=1)
@torch.no_grad()
def test_they_match_their_modules_on_every_way_out(channels, tmp_path):
    import httpx2

    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 20}
    module = randomise(timm.create_model("vit_tiny_patch16_224", in_chans=channels, **shape))
    images, mean = write_images(tmp_path / "images", channels), np.linspace(0.3, 0.6, channels)
    planes = torch.from_numpy(np.stack([*images.values()]).astype(np.float32)).permute(0, 3, 1, 2) / WHITE
    resized = F.interpolate(planes, (32, 32), mode="bilinear", antialias=True)
    expected = module((resized - torch.tensor(mean).float()[:, None, None]) / 0.25).numpy()

    settings = {"size": 32, "resize_to": 32, "keep_aspect": False, "interpolation": "bilinear"}
    settings |= {"mean": mean.tolist(), "std": 0.25, "range": [0, WHITE]}
    options = {"preprocessing": settings, "images": tmp_path / "images", "target": "cpu", "max_batch": 2}
    graph = vit_deploy.export(module, tmp_path / "vit", **options).onnx
    assert vit_deploy.verify(graph, model=module, images=list(images.values())).verdict == "passed"
    rows = vit_deploy.predict(graph, tmp_path / "images", outputs="logits").rows
    np.testing.assert_allclose([row["logits"] for row in rows], expected, atol=1e-4)
    with serving(["serve", "--engine", str(graph)], port := free_port()):
        body = next(iter(images)).read_bytes()
        reply = httpx2.post(f"http://127.0.0.1:{port}/run?outputs=logits", content=body, trust_env=False)
    np.testing.assert_allclose(reply.json()["outputs"]["logits"], expected[:1], atol=1e-4)
