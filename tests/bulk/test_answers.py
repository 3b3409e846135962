"""Boxes, maps and pictures, from images of mixed sizes."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import vit_deploy
from tests.bulk.test_outputs import read
from tests.bulk.test_shards import write_tar
from tests.deploy.painter import BOXES, COLOURS, painted, write_painter
from tests.deploy.support import png, run, run_json
from vit_deploy.bulk import folders, tables
from vit_deploy.errors import BadInput
from vit_deploy.pictures.marks import colour_of

CORNERS = ("xmin", "ymin", "xmax", "ymax")
IMAGES = {"a.png": painted(24, 48), "b.png": painted(40, 16, green=0), "c.png": painted(16, 16, 9, 9)}


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return write_painter(tmp_path_factory.mktemp("detector"), "logits", "boxes", "features")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return write_painter(tmp_path_factory.mktemp("segmenter"), "mask")


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name, pixels in IMAGES.items():
        Image.fromarray(pixels).save(f"in/{name}")


def mask_in(row):
    with Image.open(row["map"]) as image:
        return np.asarray(image)


def assert_masks(rows):
    for row in rows:
        with Image.open(row["path"]) as image:
            np.testing.assert_array_equal(mask_in(row), np.asarray(image).argmax(2))


class TestBoxes:
    @pytest.fixture(autouse=True)
    def out_of_range(self, images):
        Image.fromarray(painted(8, 400)).save("in/d.png")

    @pytest.mark.parametrize("format", ["parquet", "jsonl"])
    def test_none_found_is_not_the_same_as_not_done(self, detector, format):
        run_json("predict", "--engine", detector, "in", "--skip-bad", "--out", out := Path(f"rows.{format}"))
        two, one, none, bad = rows = read(out)
        assert [box["label"] for box in two["detections"]] == list(COLOURS[:2])
        np.testing.assert_allclose([box["score"] for box in two["detections"]], [0.978, 0.788], atol=1e-3)
        np.testing.assert_allclose([one["detections"][0][name] for name in CORNERS], BOXES[0] * [16, 40, 16, 40])
        assert none["detections"] == [] and bad["detections"] is None
        assert "d.png: it is 400 wide and 8 high" in bad["error"]
        np.testing.assert_allclose([row["embedding"] for row in rows[:3]], [i.mean((0, 1)) for i in IMAGES.values()])

    def test_a_box_has_a_line_in_csv_and_in_the_terminal(self, detector):
        vit_deploy.predict(detector, "in", skip_bad=True, out="rows.csv")
        rows = list(csv.DictReader(io.StringIO(Path("rows.csv").read_text())))
        assert [(row["path"][3], row["detections"], row["label"], row["xmax"]) for row in rows] == [
            ("a", "2", "red", "30.0"),
            ("a", "2", "'=green", "48.0"),
            ("b", "1", "red", "10.0"),
            ("c", "0", "", ""),
            ("d", "", "", ""),
        ]
        shown = run("predict", "--engine", detector, "in/a.png", "in/c.png", "--threshold", 0.9).stdout
        assert shown.split()[7:] == ["in/a.png", "97.8%", "red", "6", "6", "30", "18", "in/c.png", "no", "boxes"]

    @pytest.mark.parametrize("change", [{"threshold": 0.9}, {"size": 32}, {"plot": "plots"}])
    def test_other_options_are_never_mixed_in(self, detector, change, inferred):
        message = f"another .*`{next(iter(change))}`"
        with pytest.raises(BadInput, match=r"d\.png"):
            vit_deploy.predict(detector, "in", out="rows.parquet")
        with pytest.raises(BadInput, match=message):
            vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, **change)
        assert vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, threshold=0.5).resumed == 3
        first = read(Path("rows.parquet"))
        with pytest.raises(BadInput, match=message):
            vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, update=True, **change)
        inferred.clear()
        vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, update=True)
        assert read(Path("rows.parquet")) == first and not inferred
        vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, **change)
        with pytest.raises(BadInput, match=message):
            vit_deploy.predict(detector, "in", out="rows.parquet", skip_bad=True, update=True)

    def test_a_picture_is_upright(self, detector):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        Image.fromarray(painted(32, 64)).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
        (row,) = vit_deploy.predict(detector, "turned.png", plot="plots").rows
        with Image.open(row["plot"]) as picture:
            assert (row["plot"], picture.size) == (str(Path("plots/turned.png.jpg")), (640, 320))
            np.testing.assert_allclose(picture.getpixel((81, 160)), colour_of(0), atol=25)


class TestMaps:
    def test_a_mask_is_at_its_images_size(self, segmenter):
        Image.fromarray(painted(200, 300)).save("in/large.png")
        rows = run_json("predict", "--engine", segmenter, "in", "--maps", "out", "--plot", "out")["rows"]
        assert_masks(rows[:3])
        assert mask_in(rows[3]).shape == (200, 300) and "mask" not in rows[0]
        written = {path.as_posix() for path in Path("out").rglob("*")}
        assert written == {"out/in", *(f"out/{row['path']}.{suffix}" for row in rows for suffix in ("png", "jpg"))}

    def test_several_maps_and_what_a_crop_hides(self, tmp_path):
        graph = write_painter(tmp_path / "model", "mask", "depth", crop=True)
        Image.fromarray(painted(16, 32)).save("wide.png")
        (row,) = vit_deploy.predict(graph, "wide.png", maps="out", plot="plots").rows
        assert mask_in({"map": row["map_mask"]})[0].tolist() == [255] * 8 + [0] * 8 + [1] * 8 + [255] * 8
        np.testing.assert_array_equal(np.load(row["map_depth"])[0], np.repeat([np.nan, 250, 0, np.nan], 8))

    def test_no_two_images_share_a_file(self, segmenter):
        names = ["work/a.png", "work/a.bmp", "work/a.png.png", "work/_/a.png", "work/__/a.png", "a.png"]
        names += [f"work/{'x' * 248}{end}.png" for end in "12"] + ["work/\udcff.png", "work/\\xff.png"]
        pixels = [painted(8, 8 + index) for index in range(len(names) + 4)]
        for name, each in zip(names, pixels, strict=False):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(png(each))
        write_tar("work/s.tar", [("../../a.png", png(each)) for each in pixels[-4:-2]])
        pq.write_table(pa.table({"image": [[png(each) for each in pixels[-2:]]]}), "work/s.parquet")
        rows = vit_deploy.predict(segmenter, [*names, "work/s.tar", "work/s.parquet"], maps="work/out").rows
        assert [mask_in(row).shape for row in rows] == [each.shape[:2] for each in pixels]
        assert sum(path.is_file() for path in Path("work/out").rglob("*")) == len(pixels)

    def test_names_that_a_disk_would_take_for_one(self, segmenter, monkeypatch):
        monkeypatch.setattr(folders.Folders, "ignore_case", lambda self: True)
        assert_masks(vit_deploy.predict(segmenter, "in", maps="out").rows)
        shutil.copy("in/b.png", "in/A.png")
        with pytest.raises(BadInput, match="differ only in case"):
            vit_deploy.predict(segmenter, "in", maps="out")

    @pytest.mark.parametrize("out", [None, "rows.csv"])
    def test_a_run_resumes_and_makes_lost_files_again(self, segmenter, out, inferred):
        Path("in/d.png").touch()
        with pytest.raises(BadInput, match="Finished work is kept"):
            vit_deploy.predict(segmenter, "in", maps="out", out=out)
        Path("in/d.png").unlink()
        os.truncate("out/in/b.png.png", 10)
        inferred.clear()
        assert vit_deploy.predict(segmenter, "in", maps="out", out=out).resumed == 2 and inferred == [1]
        assert_masks({"path": f"in/{name}", "map": f"out/in/{name}.png"} for name in IMAGES)
        assert [path.name for path in Path("out").iterdir()] == ["in"]

    def test_update_trusts_no_file_that_another_run_replaced(self, segmenter, inferred, tmp_path):
        vit_deploy.predict(segmenter, "in", maps="out", out="rows.parquet")
        vit_deploy.predict(write_painter(tmp_path / "other", "mask", crop=True), "in/a.png", maps="out")
        Path("out/in/b.png.png").unlink()
        inferred.clear()
        assert vit_deploy.predict(segmenter, "in", maps=tmp_path / "out", out="rows.parquet", update=True).resumed == 1
        assert sum(inferred) == 2
        assert_masks(read(Path("rows.parquet")))
        with pytest.raises(BadInput, match="another `maps`"):
            vit_deploy.predict(segmenter, "in/a.png", maps="elsewhere", out="rows.parquet", update=True)

    @pytest.mark.parametrize(
        ("named", "folder", "message"),
        [
            ("in", "in", "among the images"),
            (".", "out", "among the images"),
            ("in/a.png", ".", "folder of its own"),
            ("linked", "in", "folder of its own"),
            ("in", "in/a.png", "is a file"),
            ("in", "trap", "A link leads"),
        ],
    )
    def test_nothing_is_written_among_the_inputs(self, segmenter, named, folder, message):
        for link, target in ("linked/a.png", "../in/a.png"), ("trap/in", "../in"):
            Path(link).parent.mkdir()
            Path(link).symlink_to(target)
        with pytest.raises(BadInput, match=message):
            vit_deploy.predict(segmenter, named, maps=folder)
        assert sorted(path.name for path in Path("in").iterdir()) == list(IMAGES)


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_outputs_that_follow_the_size(segmenter, format, inferred, monkeypatch):
    Path("in/0.png").touch()
    vit_deploy.predict(segmenter, "in", out=(out := Path(f"rows.{format}")), skip_bad=True)
    first = read(out)
    assert [row["mask"] for row in first] == [None, *(each.transpose(2, 0, 1).tolist() for each in IMAGES.values())]
    if format == "parquet":
        inferred.clear()
        vit_deploy.predict(segmenter, "in", out=out, skip_bad=True, update=True)
        assert read(out) == first and not inferred
    monkeypatch.setattr(tables, "_MAX_VALUES_AS_TEXT", 3000)
    with pytest.raises(BadInput, match="would hold 3,456 values"):
        vit_deploy.predict(segmenter, "in/a.png")


@pytest.mark.parametrize(("size", "shape"), [("12", (3, 12, 24)), ("12x20", (3, 12, 20))])
def test_size(segmenter, size, shape):
    (row,) = run_json("predict", "--engine", segmenter, "in/a.png", "--size", size)["rows"]
    assert np.shape(row["mask"]) == shape


def test_classes_and_patches_are_drawn(engine, tmp_path):
    for graph, height in (engine, 439), (write_painter(tmp_path / "model", "features", "tokens"), 320):
        with Image.open(vit_deploy.predict(graph, "in/a.png", plot="plots").rows[0]["plot"]) as picture:
            assert picture.size == (640, height)


def test_bands_come_as_arrays_and_tiffs(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    graph = write_painter(tmp_path / "model", "depth", "features", bands=6)
    bands = np.random.default_rng(0).integers(0, 4096, (20, 30, 6), np.uint16)
    Path("scenes").mkdir()
    np.save("scenes/a.npy", bands)
    tifffile.imwrite("scenes/b.tif", bands, photometric="minisblack", planarconfig="contig")
    write_tar("s.tar", [("a.npy", Path("scenes/a.npy").read_bytes())])
    rows = vit_deploy.predict(graph, ["scenes", "s.tar"], maps="out", plot="out", outputs="features").rows
    assert len(rows) == 3
    for row in rows:
        np.testing.assert_allclose(np.load(row["map"]), bands[..., 0] / 4095, atol=1e-5)
        np.testing.assert_allclose(row["embedding"], bands.mean((0, 1)) / 4095, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("detector", ["--maps", "out"], "this model gives none"),
        ("detector", ["--threshold", "50"], "from 0 to 1"),
        ("detector", ["--threshold", "nan"], "from 0 to 1"),
        ("detector", ["--size", "16,32"], "HEIGHTxWIDTH"),
        ("detector", ["--size", "128"], "8x8 to 64x64"),
        ("detector", ["--plot", ""], "the folder to write to"),
        ("detector", ["--plot", "out", "--outputs", "features"], "none of them"),
        ("engine", ["--threshold", "0.5"], "is for a detector"),
        ("engine", ["--size", "32"], "has one size"),
    ],
)
def test_an_option_is_used_or_refused(model, options, message, request):
    refused = run("predict", "--engine", request.getfixturevalue(model), "in", *options)
    assert refused.exit_code == 2 and message in refused.stderr and not Path("out").exists()
