"""Transforms are read by what they do. Each is held to its own pixels, on sizes that the reader has not seen."""

import io
import json
import random

import numpy as np
import open_clip
import pytest
import timm.data
import torch
import transformers as hf
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms as T
from torchvision.transforms import v2

from tests.reference.tiny import MEAN, STD
from vit_deploy.errors import BadInput
from vit_deploy.images import read_batch, read_pixels
from vit_deploy.images.sizes import size_by_rule
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.opening import open_source
from vit_deploy.sources.pixels import normalise, with_model_channels
from vit_deploy.sources.request import Request
from vit_deploy.sources.transforms.reading import read_transform
from vit_deploy.sources.transforms.settings import Settings, as_settings
from vit_deploy.sources.transforms.transform import Transform

SQUARE, TENSOR = {"height": 40, "width": 40}, (T.ToTensor(), T.Normalize(MEAN, STD))


def on_blue(image):
    canvas = Image.new("RGBA", image.size, (10, 20, 200, 255))
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")


def by_timm(size, **options):
    return timm.data.create_transform((3, *size), interpolation="bicubic", **options)


EXACT = {
    "LLaVA": lambda: hf.LlavaImageProcessorPil(size={"shortest_edge": 40}, crop_size=SQUARE, do_pad=True),
    "PoolFormer": lambda: hf.PoolFormerImageProcessorPil(size={"shortest_edge": 40}, crop_size=SQUARE),
    "LeViT": lambda: hf.LevitImageProcessorPil(size={"shortest_edge": 40}, crop_size=SQUARE),
    "EfficientNet": lambda: hf.EfficientNetImageProcessorPil(size=SQUARE, rescale_offset=True, resample=0),
    "MobileViT": lambda: hf.MobileViTImageProcessorPil(size={"shortest_edge": 47}, crop_size=SQUARE),
    "ConvNeXt": lambda: hf.ConvNextImageProcessorPil(size={"shortest_edge": 40}),
    "timm, with a border": lambda: by_timm((40, 40), crop_mode="border", crop_pct=0.9),
    "timm, smaller than its crop": lambda: by_timm((40, 40), crop_pct=1.15),
    "timm, four times as wide": lambda: by_timm((16, 64), crop_pct=0.9),
    "open_clip, padded": lambda: open_clip.image_transform(40, False, resize_mode="longest", fill_color=77),
    "cropped": lambda: T.Compose([T.Resize(45, T.InterpolationMode.LANCZOS), T.CenterCrop((30, 40)), *TENSOR]),
    "one grey channel": lambda: T.Compose([T.Grayscale(), T.Resize((24, 40)), T.ToTensor()]),
    "three grey channels": lambda: T.Compose([T.Grayscale(3), T.Resize((24, 40)), *TENSOR]),
    "BGR from 0 to 255": lambda: (
        lambda image: np.float32(image.resize((40, 40))).transpose(2, 0, 1)[::-1] - [[[104]], [[117]], [[123]]]
    ),
}
ROUNDED = {
    "SAM": lambda: hf.SamImageProcessorPil(size={"longest_edge": 40}, pad_size=SQUARE),
    "RF-DETR, with no antialiasing": lambda: hf.RfDetrImageProcessor(size=SQUARE),
    "resized as floats": lambda: T.Compose([*TENSOR, T.Resize((40, 40))]),
    "resized as bytes": lambda: v2.Compose(
        [v2.ToImage(), v2.Resize(44), v2.CenterCrop(40), v2.ToDtype(torch.float32, True)]
    ),
}


@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_a_transform_is_reproduced(name):
    transform, chance = Transform.of((EXACT | ROUNDED)[name](), name), random.Random(name)
    reading = read_transform(transform)
    found = reading.preprocessing
    assert not reading.varies and reading.exact == (name in EXACT)
    for _ in range(20):
        image = (
            Image.open(chance.choice(PHOTOS)).convert("RGB").resize((chance.randint(20, 300), chance.randint(20, 300)))
        )
        ours = with_model_channels(normalise(torch.tensor(read_batch(image, found)), found), found)[0]
        torch.testing.assert_close(
            ours, transform(image), rtol=0, atol=(1e-3 if name in EXACT else 2) / 255 / min(found.std)
        )
    assert Settings.of(json.loads(as_settings(found).strip("'"))).alone(found.size) == found


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.RandomResizedCrop(32), *TENSOR], "random, as one image gave results that differ"),
        ([T.Resize((32, 32)), T.RandomHorizontalFlip(0.001), *TENSOR], "random, as it draws random numbers"),
        ([T.Resize((32, 32))], "returns a Image"),
        ([T.Resize((32, 32)), ImageOps.mirror, *TENSOR], "upright|differs from it by"),
        ([T.Resize((32, 32)), ImageOps.autocontrast, *TENSOR], "differs from it by|upright"),
        ([T.Resize((32, 32)), T.ToTensor(), lambda x: (x - x.mean()) / x.std()], "black and white"),
        ([T.Resize((32, 32)), T.ToTensor(), torch.sqrt], "not RGB, BGR or grey"),
        (
            [*TENSOR, T.Resize((32, 32), T.InterpolationMode.BICUBIC, antialias=False)],
            r"differs from it by \d+\.\d grey levels",
        ),
        ([T.Resize(32), T.Pad(8, padding_mode="reflect"), T.CenterCrop(40), *TENSOR], "differs from it by|upright"),
        ([T.Resize((32, 32)), T.FiveCrop(24), lambda crops: torch.stack([*map(T.ToTensor(), crops)])], "not one image"),
    ],
)
def test_a_transform_that_cannot_be_reproduced_is_refused_with_the_difference(steps, message):
    with pytest.raises(BadInput, match=message):
        read_transform(Transform.of(T.Compose(steps), "It"))


def test_padding_that_a_mask_hides_is_refused():
    processor = hf.DetrImageProcessorPil(size={"max_height": 40, "max_width": 40}, pad_size=SQUARE)
    with pytest.raises(BadInput, match="pixel_mask"):
        read_transform(Transform.of(processor, "It"))


def net():
    return nn.Sequential(nn.Conv2d(3, 20, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def opened(model, **options):
    return open_source(Request(model=model, **options))


def test_a_size_that_varies_gives_a_range_unless_one_size_is_asked_for():
    transform = T.Compose([T.Resize(32, T.InterpolationMode.BICUBIC), *TENSOR])
    sizes = opened(nn.Conv2d(3, 4, 1), preprocessing=transform).preprocessing.sizes
    assert (sizes.smallest, sizes.largest, size_by_rule(100, 255, sizes)) == ((32, 32), (128, 128), (32, 81))
    found = opened(net(), preprocessing=transform, size=(24, 40)).preprocessing
    assert (found.resize_to, found.keep_aspect, found.interpolation, found.mean) == ((24, 40), False, "bicubic", MEAN)


def test_transparency_is_treated_as_the_source_treats_it(tiny):
    Image.new("RGBA", (50, 40), (200, 100, 0, 51)).save(file := io.BytesIO(), "PNG")
    blending = opened(net(), preprocessing=T.Compose([on_blue, T.Resize((32, 32)), *TENSOR]))
    assert read_pixels(file.getvalue(), blending.preprocessing)[9, 9].tolist() == [48, 36, 160]
    for source in (opened(**tiny("clip").load_args), opened(**tiny("timm").load_args)):
        assert read_pixels(file.getvalue(), source.preprocessing)[9, 9].tolist() == [200, 100, 0]


def test_a_transform_may_be_named_or_made_by_a_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "their_data.py").write_text(
        "from torchvision import transforms as T\n"
        "val = T.Compose([T.Resize((16, 24)), T.ToTensor()])\n"
        "def make(train=False): return val\n"
        "def apply(image): return val(image)\n"
    )
    for name in ("val", "make", "apply"):
        assert opened(net(), preprocessing=f"their_data:{name}").preprocessing.size == (16, 24)
    with pytest.raises(BadInput, match="their_data:gone cannot be made"):
        opened(net(), preprocessing="their_data:gone")


class Probe(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.training = backbone, False

    def forward(self, images):
        return self.backbone(images).pooler_output


def test_a_module_is_not_given_its_backbones_crop_unasked(tiny):
    module, usual = Probe(tiny("dinov2").model), opened(**tiny("dinov2").load_args).preprocessing
    for given, message in [
        (None, "`preprocessing='backbone'`, which is '{"),
        ({"mean": 0.5, "std": 0.5}, "at least a size"),
        ({"size": 32, "mean": 0.5, "std": 0.5}, "leaves out resize_to, keep_aspect, interpolation"),
    ]:
        with pytest.raises(BadInput, match=message):
            opened(module, preprocessing=given)
    assert opened(module, preprocessing="backbone").preprocessing == usual


def test_patch_tokens_cover_the_whole_image_unless_a_crop_is_asked_for(tiny):
    options = tiny("dinov2").load_args
    assert opened(**options).preprocessing.crops
    assert not opened(**options, outputs=["tokens"]).preprocessing.crops
    assert opened(**options, outputs=["tokens"], preprocessing={"keep_aspect": True}).preprocessing.resize_to == (
        37,
        37,
    )


def test_a_strip_is_padded_in_bounded_memory():
    padded = Settings(mean=0, std=1, pad="before", fill=[9, 8, 7]).alone((32, 32))
    pixels = read_pixels(np.full((200, 6400, 1), 200, np.uint8), padded)
    assert pixels[0, 0].tolist() == [9, 8, 7] and pixels[15:17, :, 0].mean() > 70
    with pytest.raises(BadInput, match="too long to pad"):
        read_pixels(np.zeros((1, 900_000), np.uint8), Settings(mean=0, std=1, pad="before").alone((224, 224)))


def test_bgr_reaches_the_model(tiny):
    model, transform = net(), EXACT["MobileViT"]()
    image = Image.open(PHOTOS[0]).convert("RGB")
    source = load_checkpoint(model, preprocessing=transform).source
    with torch.no_grad():
        ours = source.module(normalise(torch.tensor(read_batch(image, source.preprocessing)), source.preprocessing))
        torch.testing.assert_close(next(iter(ours.values())), model(transform(image, return_tensors="pt").pixel_values))
