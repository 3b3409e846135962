import csv
import io
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vit_deploy.accuracy.labels import read_labels
from vit_deploy.errors import BadInput

IMAGES = [Path("photos/a/1.jpg"), Path("photos/b/é 2.jpg")]
CLASSES = ["cat", "tench, Tinca tinca", "crane", "crane"]


def read(tmp_path, text, images=IMAGES, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_labels(tmp_path / "labels.csv", images, CLASSES)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.jpg,1\né 2.jpg,0\n",
        "\ufefffile,label\r\n\r\né 2.jpg,0\r\n,\r\n1.jpg,1",
        "File;Label\n1.jpg;tench, Tinca tinca\né 2.jpg;cat\n",
        'My labels\n\nlabel,note,path\n"tench, Tinca tinca",x,a\\1.jpg\n0.0,,./b/e\u0301 2.jpg\n',
        "file\tlabel\n 1.jpg \t 1\né 2.jpg\t0\nunused.jpg\t3\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.jpg,1\n", "header row"),
        ("file,label\n1.jpg,1\n", "no label for .*é 2.jpg"),
        ("file,label\n1.jpg,4\n", "line 2: '4' is neither"),
        ("file,label\n1.jpg,crane\n", "class 2 or 3"),
        ("file,label\n1.jpg,1\n\n1.jpg,2\n", "line 4: 1.jpg already"),
        ("file,label\n1.jpg\n", "line 2: a row needs both"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


def test_one_name_for_two_images_is_ambiguous(tmp_path):
    with pytest.raises(BadInput, match="Add the folder"):
        read(tmp_path, "file,label\n1.jpg,1\n", [Path("a/1.jpg"), Path("b/1.jpg")])


def test_utf16_is_named(tmp_path):
    with pytest.raises(BadInput, match="Save it as UTF-8"):
        read(tmp_path, "file,label\n", encoding="utf-16")


NAMES = st.text('ab ,;"\t|é', max_size=6).map(lambda middle: f"x{middle}.jpg")


@settings(derandomize=True, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(NAMES, st.integers(0, 3), min_size=1), st.sampled_from(",;\t"))
def test_what_pythons_csv_writes_reads_back(tmp_path, labels, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("file", "label"), *labels.items()])
    assert read(tmp_path, text.getvalue(), [Path(name) for name in labels]) == list(labels.values())


def test_the_header_says_whether_numbers_are_names(tmp_path):
    table = tmp_path / "labels.csv"
    for column, expected in (("class_index", [1]), ("class_name", [0])):
        table.write_text(f"file,{column}\n1.jpg,1\n")
        assert read_labels(table, IMAGES[:1], ["1", "2"]) == expected
    table.write_text("file,label\n1.jpg,1\n")
    with pytest.raises(BadInput, match="class_index or class_name"):
        read_labels(table, IMAGES[:1], ["1", "2"])


def in_folders(root, *folders):
    images = [root / folder / "deeper" / "a.jpg" for folder in folders]
    for image in images:
        image.parent.mkdir(parents=True)
    return images


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["dog", "cat"], ["cat", "dog", "bird"], [1, 0]),
        (["Golden_Retriever", "cre\u0300me-bru\u0302le\u0301e"], ["crème brûlée", "golden retriever"], [1, 0]),
        (["tench", "goldfish"], ["tench, Tinca tinca", "goldfish, Carassius auratus"], [0, 1]),
        (["002", "10"], list("abcdefghijk"), [2, 10]),
        (["1", "2"], ["2", "1", "0"], [1, 0]),  # names win over indices
        (["n01443537", "n15075141"], [str(index) for index in range(1000)], [1, 999]),
        (["tulip", "daisy", "rose"], ["0", "1", "2"], [2, 0, 1]),
    ],
)
def test_a_folder_for_each_class(folders, names, expected, tmp_path, notes):
    assert read_labels(tmp_path, in_folders(tmp_path, *folders), names) == expected
    assert any("dataset's order" in note for note in notes) == ("tulip" in folders)


@pytest.mark.parametrize(
    ("folders", "names", "message"),
    [
        (["cat", "hamster"], ["cat", "dog"], "hamster names no single class"),
        (["crane"], ["crane", "crane"], "crane names no single class"),
        (["tulip", "daisy"], ["0", "1", "2"], "names no single class"),
    ],
)
def test_a_folder_that_names_no_class(folders, names, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read_labels(tmp_path, in_folders(tmp_path, *folders), names)
    with pytest.raises(BadInput, match="in no subfolder"):
        read_labels(tmp_path, [tmp_path / "loose.jpg"], names)
