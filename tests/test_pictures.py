"""Pictures show an answer where it is on the upright photograph."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from vit_deploy.errors import BadInput
from vit_deploy.pictures.lettering import line_of
from vit_deploy.pictures.marks import GREY, colour_of
from vit_deploy.pictures.plot import plot, side_by_side
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.classes import Prediction
from vit_deploy.runtime.answers.maps import UNSEEN, Segmentation

BLACK = np.zeros((40, 80, 3), np.uint8)  # shown at 8 times its size
RAMP = np.tile(np.arange(80, dtype=np.float32), (40, 1))


def boxes(*corners, label="cat"):
    count = len(corners)
    xyxy = np.array(corners, np.float32).reshape(count, 4)
    return Detections(xyxy, np.full(count, 0.9, np.float32), np.full(count, 3), (label,) * count)


@pytest.mark.parametrize(("width", "shown"), [(8, 640), (800, 800), (4096, 2048)])
def test_a_box_lies_on_the_upright_photograph(width, shown):
    upright = Image.new("RGB", (width, width // 2))
    upright.paste("white", (0, 0, width // 4, width // 2))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file := io.BytesIO(), "JPEG", exif=exif)
    picture = plot(file.getvalue(), [boxes([width / 2, width / 8, width * 0.75, width * 0.375])])
    assert picture.size == (shown, shown // 2) and not picture.getexif()
    assert min(picture.getpixel((shown // 16, shown // 4))) > 200
    assert picture.getpixel((shown // 2 + 1, shown // 4)) == colour_of(3)
    assert picture.getpixel((shown * 5 // 8, shown * 3 // 8 - 1)) == colour_of(3)
    assert max(picture.getpixel((shown * 5 // 8, shown // 4))) < 30


def test_boxes_past_the_edge_or_inside_out_and_none_at_all():
    assert plot(BLACK, boxes([-50, -50, 500, 500], [60, 30, 40, 20])).getpixel((639, 319)) == colour_of(3)
    image = Image.new("RGB", (640, 320))
    plot(image, boxes([1, 1, 99, 99]))
    assert image.getbbox() is None and plot(image, boxes()).getbbox() is None


def test_a_mask_has_its_colours_and_a_legend():
    ids = np.select([RAMP < 10, RAMP < 40], [UNSEEN, 0], 5).astype(np.int32)
    picture = np.asarray(plot(BLACK, Segmentation(ids, ("sky",))))
    for column, colour in (30, GREY), (100, colour_of(0)), (600, colour_of(5)):
        np.testing.assert_allclose(picture[5, column], 0.55 * np.array(colour), atol=1)
        assert (picture[320:] == colour).all(2).sum() > 100


def test_depths_side_by_side_share_their_colours():
    unseen = np.where(RAMP < 5, np.nan, RAMP)
    picture = np.asarray(side_by_side(BLACK, {"one": unseen, "other": unseen + 20})).astype(int)
    one, other = picture[100, :640], picture[100, -640:]
    assert tuple(one[0]) == GREY and one[80].sum() < one[320].sum() < one[600].sum()
    np.testing.assert_array_equal(other[80:400], one[240:560])


def test_like_patches_get_like_colours():
    kinds = np.arange(32).reshape(4, 8) % 3
    features = np.random.default_rng(0).normal(size=(3, 12)).astype(np.float32)[kinds]
    colours = np.asarray(plot(BLACK, features))[40::80, 40::80, :2]
    assert [len(np.unique(colours[kinds == kind], axis=0)) for kind in range(3)] == [1, 1, 1]
    assert len(np.unique(colours.reshape(-1, 2), axis=0)) == 3


def test_a_bar_is_as_long_as_its_score():
    picture = np.asarray(plot(BLACK, [[Prediction(0, "", 0.6), Prediction(1, "", 0.3)]]))[320:]
    lengths = set((picture == (166, 206, 250)).all(2).sum(1).tolist()) - {0}
    np.testing.assert_allclose(sorted(lengths), [0.3 * 626, 0.6 * 626], atol=2)


def test_any_name_is_one_line_that_fits():
    assert line_of("a\nb\x00\udc80\U0010fffd", 14, 600).text == r"a\nb\x00\udc80\U0010fffd"
    line = line_of("x" * 10**6, 14, 200, " (90%)")
    assert line.text.endswith("x... (90%)") and 180 < line.width <= 200
    pictures = [plot(BLACK, boxes([9, 9, 30, 30], label=label)).tobytes() for label in "猫犬éè"]
    assert len(set(pictures)) == 4


def test_deep_images_and_opencv_frames():
    bands = np.stack([RAMP * 40] * 6).astype(np.uint16)
    picture = plot(bands, boxes())
    assert (picture.size, picture.getpixel((0, 0)), picture.getpixel((639, 0))) == ((640, 320), (0,) * 3, (255,) * 3)
    assert plot(BLACK + np.uint8([200, 0, 0]), boxes(), order="bgr").getpixel((0, 0)) == (0, 0, 200)


@pytest.mark.parametrize(
    ("image", "answer", "message"),
    [
        (BLACK, RAMP.T, "40 wide and 80 high, and the image is 80 wide and 40 high"),
        (BLACK, [RAMP, RAMP], "2 answers"),
        (BLACK, RAMP[0], r"array of shape \[80\]"),
        (BLACK, {"logits": RAMP}, "Cannot draw dict"),
        (b"text", RAMP, "not a JPEG"),
    ],
)
def test_what_cannot_be_drawn_is_refused(image, answer, message):
    with pytest.raises(BadInput, match=message):
        plot(image, answer)
