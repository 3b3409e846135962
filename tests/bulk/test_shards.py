import gzip
import io
import os
import shutil
import sqlite3
import tarfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels
from tests.deploy.support import png, read_jsonl
from vit_deploy.bulk import parquet, tar
from vit_deploy.bulk.rows import File
from vit_deploy.bulk.shards import Reader, entries_of
from vit_deploy.errors import BadInput

PIXELS = random_pixels(40)


PNGS = [png(pixels) for pixels in PIXELS]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                archive.addfile(member)
    return path


def samples(numbers):
    return [
        each for n in numbers for each in ((f"{n:04}.cls", b"7"), (f"{n:04}.png", PNGS[n]), (f"{n:04}.json", b"{}"))
    ]


@pytest.fixture
def predict(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rows(*images, **options):
        rows.report = vit_deploy.predict(engine, images, out="out.jsonl", **{"skip_bad": True} | options)
        return read_jsonl(tmp_path / "out.jsonl")

    return rows


def assert_rows(rows, numbers):
    expected = expected_outputs(PIXELS[list(numbers)])["embedding"]
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-4)


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.TGZ", "w:gz"), ("a.tar.xz", "w:xz")])
def test_a_webdataset_shard(predict, name, mode):
    long, odd = f"{'deep/' * 30}x.JPG", os.fsdecode(b"./caf\xe9.png")
    extra = [(long, PNGS[3]), (odd, PNGS[4]), ("0000.png", PNGS[5]), ("same.png", (tarfile.LNKTYPE, "0001.png"))]
    extra += [(".cache/.b.png", PNGS[6]), ("0007.img", PNGS[7])]
    junk = [("._0000.png", b"fork"), ("__MACOSX/a.png", b"fork"), ("folder.png", (tarfile.DIRTYPE, ""))]
    rows = predict(write_tar(name, [*samples(range(3)), *junk, *extra], mode))
    names = [
        "0000.png",
        "0001.png",
        "0002.png",
        long,
        r"caf\xe9.png",
        "0000.png",
        "same.png",
        ".cache/.b.png",
        "0007.img",
    ]
    assert [row["path"] for row in rows] == [f"{name}#{member}" for member in names]
    assert_rows(rows, [0, 1, 2, 3, 4, 5, 1, 6, 7])


@pytest.mark.parametrize(
    "column",
    [
        pa.array(PNGS),
        pa.array(PNGS, pa.large_binary()),
        pa.array([{"bytes": content, "path": "not/here.png"} for content in PNGS]),
    ],
    ids=["binary", "large", "hugging face"],
)
def test_a_parquet_file(predict, column):
    pq.write_table(pa.table({"hash": [b"x"] * 40, "jpg": column, "label": range(40)}), "a.parquet", row_group_size=25)
    rows = predict("a.parquet")
    assert [row["path"] for row in rows] == [f"a.parquet#{row}" for row in range(40)]
    assert_rows(rows, range(40))


def test_bad_records_get_their_own_rows(predict, tmp_path):
    (tmp_path / "beside.png").write_bytes(PNGS[1])
    cells = [{"bytes": PNGS[0], "path": None}, None, {"bytes": b"<html>"}, {"bytes": None, "path": "beside.png"}]
    pq.write_table(pa.table({"image": cells}), "a.parquet")
    write_tar("a.tar", [("link.png", (tarfile.SYMTYPE, "beside.png")), ("empty.png", b""), *samples([2])])
    rows = predict("a.parquet", "a.tar")
    assert_rows([rows[0], rows[3], rows[6]], range(3))
    assert [row["error"].partition(", PNG")[0] for row in rows if row["error"]] == [
        "Cannot read a.parquet#1: it is null.",
        "Cannot read a.parquet#2: it is not a JPEG",
        "Cannot read a.tar#link.png: it is not a plain file.",
        "Cannot read a.tar#empty.png: it is empty.",
    ]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.tar", lambda path: path.write_text("<html>"), "not a tar file"),
        ("a.tar", lambda path: write_tar(path, [("a.txt", b"x")]), "but no images"),
        ("a.parquet", lambda path: path.write_text("<html>" * 9), "magic bytes"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"url": ["x"]}), path), r"none of its columns \(url\)"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"a": [b""], "b": [b""]}), path), "columns a, b may hold"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"f": ["a.png"], "mask": [b""]}), path), "f, mask may hold"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"x": [[1.0]], "mask": [b""]}), path), "only column.*mask"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"image": [[1]], "b": [b""]}), path), "'image' holds list"),
    ],
)
def test_an_unusable_shard_is_named(predict, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(BadInput, match=f"Cannot read {name}: .*{message}"):
        predict(name, skip_bad=False)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 3 * 4096 - 1), st.booleans())
def test_a_tar_that_is_cut_or_has_a_broken_header_never_looks_whole(tmp_path_factory, position, cut):
    path = write_tar(tmp_path_factory.getbasetemp() / "damaged.tar", samples(range(3)))
    content = path.read_bytes()
    with tarfile.open(path) as archive:
        headers = [member.offset for member in archive]
    at = position % (headers[-1] + 1024) if cut else headers[position % len(headers)]
    path.write_bytes(content[:at] if cut else content[:at] + b"!" + content[at + 1 :])
    parts = list(entries_of(str(path), None))
    assert parts[-1].error and not any(part.error for part in parts[:-1])
    assert len(parts) - 1 == sum(header + 512 <= at for header in headers[1::3])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 79), max_size=12))
def test_parts_can_be_read_in_any_order(tmp_path_factory, order):
    folder = tmp_path_factory.getbasetemp()
    pq.write_table(pa.table({"image": PNGS}), folder / "any.parquet", row_group_size=25)
    shards = folder / "any.parquet", write_tar(folder / "any.tgz", samples(range(40)), "w:gz")
    entries = [entry for shard in shards for entry in entries_of(str(shard), None)]
    with closing(Reader()) as reader:
        for index in order:
            _, location, part, _, stamp = entries[index]
            assert reader.with_content(File(0, "", location, stamp, part)).content == PNGS[index % 40]


@pytest.mark.parametrize("damage", ["a hole", "zeros to the end", "joined", "joined and compressed"])
def test_a_block_of_zeros_hides_no_images(predict, damage):
    whole = write_tar(Path("a.tar"), samples(range(9))).read_bytes()
    with tarfile.open("a.tar") as archive:
        at = archive.getmember("0002.png").offset
    zeros = {"a hole": 1024, "zeros to the end": len(whole) - at}.get(damage)
    content = whole[:at] + bytes(zeros) + whole[at + zeros :] if zeros else whole * 2
    Path("a.tar").write_bytes(gzip.compress(content) if "compressed" in damage else content)
    *rows, last = predict("a.tar")
    assert_rows(rows, range(2 if zeros else 9))
    assert last["path"] == "a.tar" and "after a block of zeros" in last["error"]


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_shard_that_fails_its_checksum_gives_no_scores(predict, mode, share):
    packed = bytearray(write_tar(Path("a.tar"), samples(range(40)), mode).read_bytes())
    packed[int(share * len(packed))] ^= 0x10
    Path("a.tar").write_bytes(packed)
    assert [(row["path"], row["embedding"]) for row in predict("a.tar")] == [("a.tar", None)]


def test_a_compressed_shard_that_is_cut_short_gives_what_came_before(predict):
    packed = write_tar(Path("a.tgz"), samples(range(40)), "w:gz").read_bytes()
    Path("a.tgz").write_bytes(packed[: len(packed) // 2])
    rows = predict("a.tgz")
    assert_rows(rows[:10], range(10))
    assert "cut short" in rows[-1]["error"]


def test_empty_shards_are_no_error(predict):
    pq.write_table(pa.table({"image": pa.array([], pa.binary())}), "a.parquet")
    assert predict("a.parquet", write_tar("a.tar", []), write_tar("a.tgz", [], "w:gz"), skip_bad=False) == []


def test_listing_a_tar_keeps_nothing_for_each_member(tmp_path):
    def peak(count):
        path = write_tar(tmp_path / "a.tar", [(f"{n}.png", b"") for n in range(count)])
        tracemalloc.start()
        try:
            assert sum(1 for _ in entries_of(str(path), None)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(200) + 200_000


def test_bad_cells_do_not_make_a_row_group_be_read_again(predict, monkeypatch):
    pq.write_table(pa.table({"jpg": [None if n % 4 == 0 else PNGS[n] for n in range(40)]}), "a.parquet")
    passes, real = [], parquet._cells
    monkeypatch.setattr(parquet, "_cells", lambda *arguments: passes.append(1) or real(*arguments))
    assert_rows([row for row in predict("a.parquet") if not row["error"]], [n for n in range(40) if n % 4])
    assert len(passes) == 1


@pytest.mark.parametrize("form", ["bytes", "hugging face", "paths"])
def test_lists_and_paths_are_read_and_the_mask_only_when_it_is_named(predict, form):
    Path("data/files").mkdir(parents=True)
    for n in range(3):
        Path(f"data/files/{n}.png").write_bytes(PNGS[n])
    cell = {"bytes": PNGS.__getitem__, "hugging face": lambda n: {"bytes": PNGS[n]}, "paths": "files/{}.png".format}[
        form
    ]
    columns = {"images": [[cell(0), cell(1)], [], [cell(2)]], "mask": PNGS[3:6], "photo": list(map(cell, (2, 1, 0)))}
    pq.write_table(pa.table(columns), "data/a.parquet", row_group_size=2)
    rows = predict("data/a.parquet")
    assert [row["path"] for row in rows] == [f"data/a.parquet#{place}" for place in ("0.0", "0.1", "2.0")]
    assert_rows(rows, range(3))
    assert_rows(predict("data", column="photo"), [2, 1, 0])
    assert_rows(predict("data/a.parquet", column="mask"), range(3, 6))
    for source, message in ("data/a.parquet", "Choose `column` from images, mask"), ("data/files", "is for Parquet"):
        with pytest.raises(BadInput, match=message):
            predict(source, column="picture", skip_bad=False)


def test_a_folder_stands_for_its_only_kind_of_images(predict):
    Path("data").mkdir()
    pq.write_table(pa.table({"image": PNGS[:2]}), "data/train.parquet")
    pq.write_table(pa.table({"url": ["x.jpg"]}), "data/metadata.parquet")
    write_tar("data/code.tar", [("a.py", b"pass")])
    assert_rows(predict("data"), range(2))
    assert_rows(predict("data", "data/train.parquet"), range(2))
    Path("data/teaser.png").write_bytes(PNGS[3])
    with pytest.raises(BadInput, match=r"more than one form.*teaser\.png and data/train\.parquet"):
        predict("data")
    assert_rows(predict("data", "data/train.parquet"), [3, 0, 1])
    write_tar("data/0.tar", samples([2]))
    with pytest.raises(BadInput, match=r"teaser\.png and data/0\.tar"):
        predict("data", "data/train.parquet")


@pytest.mark.parametrize("source", ["data/a.parquet", "data", "link.parquet", "linked", "hard.parquet"])
def test_the_table_never_replaces_an_input(predict, engine, source):
    Path("data").mkdir()
    pq.write_table(pa.table({"image": PNGS[:2]}), "data/a.parquet")
    Path("link.parquet").symlink_to("data/a.parquet")
    Path("linked").symlink_to("data")
    Path("hard.parquet").hardlink_to("data/a.parquet")
    with pytest.raises(BadInput, match="would replace the input"):
        vit_deploy.predict(engine, source, out="data/a.parquet")
    assert os.listdir("data") == ["a.parquet"] and pq.read_schema("data/a.parquet").names == ["image"]  # noqa: PTH208
    for _ in range(2):  # an earlier table beside the shards is no input
        assert vit_deploy.predict(engine, source, out="data/rows.parquet").files == 2


def test_shards_resume_and_a_changed_one_is_done_again(predict):
    write_tar("a.tar", samples(range(8)))
    write_tar("b.tar", [*samples([8]), ("bad.png", b"")])
    with pytest.raises(BadInput, match=r"b\.tar#bad\.png"):
        predict("a.tar", "b.tar", skip_bad=False)
    write_tar("b.tar", samples([20, 21]))
    os.utime("b.tar", (1, 1))
    assert_rows(predict("a.tar", "b.tar"), [*range(8), 20, 21])
    assert predict.report.resumed == 8


def test_a_journal_of_the_first_release_is_resumed(predict, photos):
    (photos / "0005.png").write_bytes(b"")
    with pytest.raises(BadInput):
        predict(photos, skip_bad=False)
    with closing(sqlite3.connect("out.jsonl.progress")) as journal:
        journal.execute("ALTER TABLE answers DROP COLUMN checksum")
        journal.executescript("ALTER TABLE files DROP COLUMN part; DELETE FROM job WHERE setting LIKE '`%'")
    assert (len(predict(photos)), predict.report.resumed) == (11, 7)


def test_a_damaged_answer_in_the_journal_is_worked_out_again(predict, photos):
    (photos / "0005.png").write_bytes(b"")
    with pytest.raises(BadInput):
        predict(photos, skip_bad=False)
    journal = Path("out.jsonl.progress")
    journal.write_bytes(journal.read_bytes().replace(b"class ", b"glass ", 1))
    assert "glass" not in str(predict(photos)) and predict.report.resumed == 6


@pytest.mark.parametrize("when", ["while it is listed", "before it is read", "while it is read"])
def test_a_shard_that_changes_gives_no_row_under_another_name(predict, when, monkeypatch):
    def reshuffle():
        monkeypatch.setattr(owner, name, real)
        os.utime(write_tar("new.tar", samples(reversed(range(20)))), (1, 1))
        (shutil.copy2 if when == "while it is read" else shutil.move)("new.tar", "a.tar")

    owner, name = {
        "while it is listed": (tar, "_damage"),
        "before it is read": (Reader, "image"),
        "while it is read": (tar.TarReader, "read"),
    }[when]
    real = getattr(owner, name)
    write_tar("a.tar", samples(range(20)))
    monkeypatch.setattr(owner, name, lambda *arguments: reshuffle() or real(*arguments))
    with pytest.raises(BadInput, match="has changed since it was listed"):
        predict("a.tar")
    assert_rows(sorted(predict("a.tar"), key=lambda row: row["path"]), range(20))
