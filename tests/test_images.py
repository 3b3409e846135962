import io
import itertools
import os
import struct
import subprocess
import sys
import zlib
from importlib.resources import files

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, ImageSequence

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.images import find_images, read_batch, read_pixels, stream_batches
from vit_deploy.images.batches import each_image

pytestmark = pytest.mark.filterwarnings("error")

RECIPE = Preprocessing(size=(24, 24), resize_to=(24, 24), mean=(0.5,) * 3, std=(0.5,) * 3)
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM"]

with Image.open(files("vit_deploy.photos") / "coffee.png") as _photo:
    PHOTO = _photo.convert("RGB").resize((96, 64))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def read(image):
    return read_pixels(image, RECIPE)


def distance(image, other):
    return np.abs(read(image).astype(int) - read(other)).mean()


def flat(value):
    return np.full((5, 7, 3), value, np.uint8)


def heic():
    buffer = io.BytesIO()
    pillow_heif.from_pillow(PHOTO).save(buffer, quality=90)
    return buffer.getvalue()


def png(width, height, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


class TestKinds:
    @pytest.mark.parametrize("format", FORMATS)
    def test_every_format_is_read_whatever_its_name(self, format, tmp_path):
        (tmp_path / "photo.DAT").write_bytes(encoded(PHOTO, format))
        assert distance(find_images([tmp_path])[0], PHOTO) < 4

    def test_heic_is_read_with_the_plug_in(self):
        assert distance(heic(), PHOTO) < 4

    def test_heic_under_the_brand_that_avif_shares(self):
        assert distance(heic().replace(b"ftypheic", b"ftypmif1", 1), PHOTO) < 4

    def test_heic_without_the_plug_in_names_it(self, tmp_path):
        (tmp_path / "a.heic").write_bytes(heic())
        script = (
            "import sys; sys.modules['pillow_heif'] = None; from vit_deploy.images import read_pixels;"
            "from vit_deploy.artefact.spec import Preprocessing;"
            "read_pixels(sys.argv[1], Preprocessing(size=(8, 8), resize_to=(8, 8), mean=(0,) * 3, std=(1,) * 3))"
        )
        result = subprocess.run([sys.executable, "-c", script, tmp_path / "a.heic"], capture_output=True, text=True)
        assert "BadInput" in result.stderr
        assert "pip install pillow-heif" in result.stderr

    @pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
    @pytest.mark.parametrize("orientation", range(1, 9))
    def test_exif_rotation_is_applied_once(self, format, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(PHOTO, format, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert expected.shape[:2] == ((96, 64) if orientation > 4 else (64, 96))
        for image in (data, [Image.open(io.BytesIO(data))], iter([Image.open(io.BytesIO(data))])):
            np.testing.assert_array_equal(read_batch(image, RECIPE)[0], read(expected))

    def test_damaged_exif_does_not_cost_the_image(self):
        assert distance(encoded(PHOTO, exif=b"Exif\0\0not a directory"), PHOTO) == 0

    @pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF")])
    def test_colour_modes(self, mode, format):
        assert distance(encoded(PHOTO.convert(mode), format), PHOTO) < 4

    @pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
    def test_16_bit_grey_is_scaled_and_not_clipped(self, format):
        grey = np.asarray(PHOTO.convert("L"))
        assert distance(encoded(Image.fromarray(grey.astype(np.uint16) * 257), format), grey) == 0

    def test_one_bit_images_are_resized_smoothly(self):
        image = PHOTO.convert("1")
        assert distance(encoded(image), image.convert("RGB")) == 0

    @pytest.mark.parametrize("dtype", [np.float32, np.int32])
    def test_samples_with_no_fixed_range_are_refused(self, dtype):
        with pytest.raises(BadInput, match="no fixed range"):
            read(encoded(Image.fromarray(np.ones((4, 4), dtype)), "TIFF"))

    @pytest.mark.parametrize(
        ("image", "options", "expected"),
        [
            (Image.new("RGBA", (3, 3), (255, 0, 0, 128)), {}, (255, 127, 127)),
            (Image.new("LA", (3, 3), (0, 51)), {}, (204, 204, 204)),
            (Image.new("P", (3, 3), (9, 9, 9)), {"transparency": 0}, (255, 255, 255)),
            (Image.new("RGB", (3, 3), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
            (Image.new("I;16", (3, 3), 20_000), {"transparency": 20_000}, (255, 255, 255)),
        ],
    )
    def test_transparency_is_composited_on_white(self, image, options, expected):
        assert (read(encoded(image, **options)) == expected).all()

    def test_an_animation_gives_its_first_frame(self):
        frames = [Image.fromarray(flat(value)) for value in (10, 200)]
        assert (read(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])) == 10).all()

    def test_arrays_with_any_strides(self):
        array = np.asarray(PHOTO)
        for view in (array[::-1, ::2], array[..., ::-1], np.asfortranarray(array), array[..., 0], array[..., :1]):
            expected = Image.fromarray(np.squeeze(view).copy()).convert("RGB").resize((24, 24), Image.BILINEAR)
            np.testing.assert_array_equal(read(view), expected)

    def test_the_callers_image_is_left_alone(self):
        image = Image.new("RGBA", (24, 24), (1, 2, 3, 4))
        read(image)[:] = 0
        assert (image.mode, image.getpixel((0, 0))) == ("RGBA", (1, 2, 3, 4))


class TestBadImages:
    @pytest.mark.parametrize(
        ("image", "message"),
        [
            (np.zeros((8, 8, 3), np.float32), "float32 array. Pass uint8"),
            (np.zeros((3, 8, 8), np.uint8), r"channel-first.*transpose\(1, 2, 0\)"),
            (np.zeros((2, 3, 8, 8), np.uint8), "channel-first"),
            (np.zeros((0, 8, 3), np.uint8), "no pixels"),
            (np.zeros(8, np.uint8), r"shape \[8\]"),
            (b"", "empty"),
            (b"%!PS-Adobe-3.0 EPSF-3.0", "not a JPEG"),
            (None, "NoneType"),
            (io.BytesIO(b"a\nb"), r"file\.read\(\)"),
            ("no/such.jpg", "no/such.jpg: No such file"),
            (".", "folder"),
            ([flat(0), b"text"], "index 1"),
        ],
    )
    def test_the_error_says_what_is_wrong(self, image, message):
        with pytest.raises(BadInput, match=message):
            read_batch(image, RECIPE)

    @pytest.mark.parametrize("format", FORMATS)
    def test_a_truncated_file_is_named(self, format, tmp_path):
        data = encoded(PHOTO, format)
        (tmp_path / "cut").write_bytes(data[: len(data) * 3 // 4])
        with pytest.raises(BadInput, match=r"Cannot read .*cut"):
            read(tmp_path / "cut")

    def test_a_pipe_is_refused_and_not_waited_on(self, tmp_path):
        os.mkfifo(tmp_path / "pipe.jpg")
        with pytest.raises(BadInput, match="not a regular file"):
            read(tmp_path / "pipe.jpg")

    @pytest.mark.parametrize("size", [(60_000, 60_000), (1, 100_000_000)])
    def test_a_huge_header_is_refused_before_any_decoding(self, size):
        with pytest.raises(BadInput, match=f"{size[0]}x{size[1]}, and the limit is 178 megapixels"):
            read(png(*size))

    @pytest.mark.parametrize("format", ["JPEG", "TIFF"])
    def test_108_megapixels_are_read_without_a_warning(self, format):
        options = {"compression": "packbits"} if format == "TIFF" else {}
        assert (read(encoded(Image.new("L", (12_000, 9_000), 128), format, **options)) == 128).all()

    @pytest.mark.filterwarnings("ignore")
    @settings(max_examples=200, deadline=None, derandomize=True)
    @given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4))
    def test_damage_gives_pixels_or_our_own_error(self, format, changes):
        data = bytearray(encoded(PHOTO.resize((16, 16)), format))
        for position, value in changes:
            data[position % len(data)] = value
        try:
            assert read(data).shape == (24, 24, 3)
        except BadInput as error:
            assert str(error).startswith("Cannot read the image: ")


class TestBatches:
    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(count=st.integers(0, 30), batch_size=st.integers(1, 9), threads=st.integers(1, 4))
    def test_one_row_for_each_image_in_order(self, count, batch_size, threads):
        images = [flat(value) for value in range(count)]
        assert read_batch(images, RECIPE, threads)[:, 0, 0, 0].tolist() == list(range(count))
        batches = [batch[:, 0, 0, 0].tolist() for batch in stream_batches(iter(images), RECIPE, batch_size, threads)]
        assert batches == [list(range(count))[start : start + batch_size] for start in range(0, count, batch_size)]

    def test_one_image_or_many(self):
        assert [len(list(each_image(one, RECIPE))) for one in ("a.jpg", b"ab", PHOTO, flat(0), flat(0)[..., 0])] == [
            1
        ] * 5
        for two in (np.stack([flat(0)] * 2), np.array(["a", "b"]), {"a", "b"}):
            assert len(list(each_image(two, RECIPE))) == 2

    def test_an_endless_stream_is_read_only_a_little_ahead(self):
        taken = itertools.count()
        stream = stream_batches((flat(next(taken)) for _ in itertools.count()), RECIPE, batch_size=4, threads=2)
        next(stream)
        stream.close()
        assert 8 <= next(taken) <= 12

    def test_a_generator_may_refill_its_buffer(self):
        def frames():
            buffer = flat(0)
            for value in range(20):
                buffer[:] = value
                yield buffer

        assert next(stream_batches(frames(), RECIPE, 20))[:, 0, 0, 0].tolist() == list(range(20))

    def test_the_frames_of_an_animation_stay_distinct(self):
        frames = [Image.fromarray(flat(value)) for value in (10, 100, 200)]
        animation = Image.open(io.BytesIO(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])))
        assert read_batch(ImageSequence.Iterator(animation), RECIPE)[:, 0, 0, 0].tolist() == [10, 100, 200]

    def test_one_unloaded_image_may_appear_many_times(self):
        data = encoded(PHOTO.resize((900, 900)), "JPEG")
        assert (read_batch([Image.open(io.BytesIO(data))] * 8, RECIPE, threads=4) == read(data)).all()


class TestFolders:
    def tree(self, root, names):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(encoded(Image.new("L", (1, 1))))

    def test_recursive_sorted_and_without_litter(self, tmp_path):
        wanted = ["a/deep/no-extension", "a/x.JPG", "b.png", "été [1].jpeg"]
        litter = [".hidden.png", "a/._x.JPG", "__MACOSX/a.png", ".thumbnails/a.png", "@eaDir/a.jpg", "Thumbs.db"]
        self.tree(tmp_path, litter + wanted[::-1])
        assert find_images([tmp_path]) == [tmp_path / name for name in wanted]

    def test_a_broken_image_is_listed_and_other_files_are_counted(self, tmp_path, notes):
        (tmp_path / "broken.jpg").write_text("<html>404</html>")
        (tmp_path / "dangling.png").symlink_to("nowhere")
        (tmp_path / "cars.csv").write_text("BMW,Audi,Fiat,Seat,Volvo,Skoda\n")
        os.mkfifo(tmp_path / "pipe")
        assert [path.name for path in find_images([tmp_path])] == ["broken.jpg", "dangling.png"]
        assert notes == [f"Files left out because they are not images: 2, such as {tmp_path / 'cars.csv'}."]

    @pytest.mark.parametrize("named", list(itertools.permutations([".", "a", "a/x.png"])))
    def test_overlapping_paths_and_loops_of_links_give_each_file_once(self, named, tmp_path):
        self.tree(tmp_path, ["a/x.png", "a/y.png"])
        (tmp_path / "a/up").symlink_to(tmp_path)
        assert sorted(path.name for path in find_images(tmp_path / name for name in named)) == ["x.png", "y.png"]

    def test_a_missing_or_empty_folder(self, tmp_path):
        with pytest.raises(BadInput, match="no file or folder"):
            find_images([tmp_path / "missing"])
        (tmp_path / "notes.txt").write_text("none here")
        with pytest.raises(BadInput, match="no images in"):
            find_images([tmp_path])


def test_the_journal_of_a_bulk_run_is_never_opened(tmp_path):
    for name in ("a.png", "rows.csv.progress", "rows.csv.progress-wal"):
        PHOTO.save(tmp_path / name, "PNG")
    assert find_images(tmp_path) == [tmp_path / "a.png"]
