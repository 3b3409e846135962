"""An index loses a row only when its image is gone, and never takes one that is damaged or differently made."""

import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import vit_deploy
from tests.bulk.test_shards import PNGS, samples, write_tar
from vit_deploy.errors import BadInput

INDEX = Path("index.parquet")
NAMES = [f"photos/{year}/{number}.png" for year in (2024, 2025, 2026) for number in range(2)]
FORMATS = Path(__file__).parents[1] / "formats"
RELEASED_HASHES = {
    "2": "c808cabf0274eaf72fbb393aef0aa005866a21f0acb6ac68615c06babadb683f",
    "3": "cd8ee7e26181d356113b8079e33241542cf2f9d13945785b815852f33a0aaa3f",
}

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links, and paths with slashes")


def add(name, number=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(PNGS[number])


def paths(rows):
    return [row["path"] for row in rows]


@pytest.fixture
def update(engine, tmp_path, monkeypatch, inferred):
    """Updates an index of `NAMES`, whose rows are `update.first`."""

    def update(*images, engine=engine, out=tmp_path / "home" / INDEX):
        inferred.clear()
        vit_deploy.predict(engine, images, out=out, update=True, skip_bad=True)
        return pq.read_table(out).to_pylist()

    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    for number, name in enumerate(NAMES):
        add(name, number)
    update.first = update("photos")
    return update


@pytest.fixture
def multi_label(engine, tmp_path):
    graph = shutil.copytree(engine.parent, tmp_path / "sigmoid") / engine.name
    fields = json.loads((manifest := Path(f"{graph}.json")).read_text())
    fields["architecture"]["scoring"] = "sigmoid"
    manifest.write_text(json.dumps(fields))
    return graph


def as_released(**recorded):
    """Rewrites the index with no checksums, and no record of its scoring or its folder."""
    table = pq.read_table(INDEX)
    origin = json.loads(table.schema.metadata[b"vit_deploy"])
    del origin["scoring"], origin["folder"]
    pq.write_table(table.replace_schema_metadata({"vit_deploy": json.dumps(origin | recorded)}), INDEX)


def assert_refused(message, call):
    before = (index := INDEX.absolute()).read_bytes()
    with pytest.raises(BadInput, match=message):
        call()
    assert index.read_bytes() == before and not list(index.parent.glob("*.progress"))


def test_only_what_is_gone_from_a_named_place_is_dropped(update, inferred):
    for name in ("photos/2024/0.png", "photos/2025/0.png"):
        Path(name).unlink()
    assert update("photos/2025") == update.first[:2] + update.first[3:] and not inferred
    add("photos/2027/0.png")
    assert paths(update("photos/2027")) == [*NAMES[:2], *NAMES[3:], "photos/2027/0.png"]
    shutil.rmtree("photos/2027")
    assert len(update("photos/2026/1.png")) == 6
    assert update("photos") == update.first[1:2] + update.first[3:] and not inferred


def test_another_spelling_of_a_path_is_the_same_image(update, inferred):
    Path("latest").symlink_to("photos/2026")
    Path(NAMES[5]).unlink()
    rows = update(Path("photos/2024").absolute(), "latest")
    assert sorted(Path(path).resolve() for path in paths(rows)) == [Path(name).resolve() for name in NAMES[:5]]
    assert not inferred


def test_what_is_on_a_disk_that_is_away_keeps_its_rows(update, inferred):
    add("disk/more/0.png")
    add("disk/1.png", 1)
    Path("photos/more").symlink_to("../disk/more")
    Path("photos/one.png").symlink_to("../disk/1.png")
    rows = update("photos")
    Path("disk").rename("away")
    assert sorted(update("photos"), key=lambda row: row["path"]) == rows and len(rows) == 8
    Path("away").rename("disk")
    assert update("photos") == rows and not inferred


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_files_that_a_walk_passes_over_keep_their_rows_while_they_exist(update):
    hidden = [os.fsdecode(b"photos/.old/caf\xe9.png"), "photos/.old/a.tar#1.png"]
    for name in hidden:
        add(name)
    update(*hidden)
    assert len(update("photos")) == 8
    shutil.rmtree("photos/.old")
    assert update("photos") == update.first


def test_a_shards_rows_go_when_it_is_whole_without_them_or_gone(update):
    def members():
        return {path.removeprefix("shards/") for path in paths(update("shards")) if path.startswith("shards")}

    Path("shards").mkdir()
    for name in "abc":
        write_tar(f"shards/{name}.tar", samples(range(2)))
    assert len(members()) == 6
    write_tar("shards/a.tar", samples([1]))
    os.utime("shards/a.tar", (1, 1))
    Path("shards/b.tar").write_bytes(b"half a download")
    Path("shards/c.tar").unlink()
    assert members() == {"a.tar#0001.png", "b.tar", "b.tar#0000.png", "b.tar#0001.png"}
    write_tar("shards/b.tar", [])
    assert members() == {"a.tar#0001.png"}


def test_the_same_paths_from_another_folder_are_not_taken_for_the_tables(update, monkeypatch):
    add("other/photos/2024/0.png", 9)
    with monkeypatch.context() as patch:
        assert_refused("start from .*home, and", lambda: patch.chdir("other") or update("photos"))
    moved = shutil.move(INDEX, "other")
    assert update("photos/2024", out=moved) == update.first


def test_scores_of_two_kinds_are_never_mixed(update, multi_label):
    assert_refused("another scoring", lambda: update("photos", engine=multi_label))


def test_a_released_table_is_updated_if_its_scores_are_this_models(update, multi_label):
    as_released()
    add("photos/2027/0.png")
    assert_refused("another scoring", lambda: update("photos", engine=multi_label))
    assert_refused("also name some images", lambda: update("photos/2027"))
    assert update("photos/2026", "photos/2027")[:6] == update.first


@pytest.mark.parametrize(("version", "released"), RELEASED_HASHES.items())
def test_a_released_table_still_knows_its_model(update, version, released):
    INDEX.unlink()
    rows = update("photos", engine=FORMATS / version / "vit.onnx")
    as_released(model=released)
    assert update("photos/2024", engine=FORMATS / version / "vit.onnx") == rows


def test_damage_to_a_table_is_refused_or_changes_no_row(update):
    whole, refused = INDEX.read_bytes(), 0
    for start in range(4, len(whole), len(whole) // 40):
        INDEX.write_bytes(whole[:start] + bytes([whole[start] ^ 0x10]) + whole[start + 1 :])
        try:
            assert update("photos/2025") == update.first, start
        except BadInput:
            refused += 1
    assert refused >= 10


def test_a_linked_private_table_stays_both(update):
    Path("link.parquet").symlink_to(INDEX)
    INDEX.chmod(0o600)
    add("photos/2027/0.png")
    update("photos", out="link.parquet")
    assert Path("link.parquet").is_symlink()
    assert (pq.read_table(INDEX).num_rows, INDEX.stat().st_mode & 0o777) == (7, 0o600)
