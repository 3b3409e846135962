import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vit_deploy.errors import BadInput
from vit_deploy.sources.class_names import read_class_names

NAMES = ("tench, Tinca tinca", "crème brûlée", "7 Up")


def read(folder, name, text, encoding="utf-8", counted=True):
    (folder / name).write_bytes(text.encode(encoding))
    return read_class_names(folder / name, counted=counted)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "tench, Tinca tinca\ncrème brûlée\n7 Up"),
        ("a.txt", "\ufefftench, Tinca tinca \r\n\r\ncrème brûlée\r\n7 Up\r\n\r\n"),
        ("a.txt", "tench, Tinca tinca;crème brûlée;7 Up\n"),
        ("a.txt", "tench, Tinca tinca;\ncrème brûlée;\n;\n7 Up;\n"),
        ("a.txt", "0: tench, Tinca tinca\n1: crème brûlée\n2: 7 Up\n"),
        ("a.txt", "index,name\n0,tench, Tinca tinca\n1,crème brûlée\n2,7 Up\n"),
        ("a.csv", 'label\n"tench, Tinca tinca"\ncrème brûlée\n7 Up\n'),
        ("a.csv", '"tench, Tinca tinca",crème brûlée,7 Up\n'),
        ("a.csv", '2,7 Up\n0,"tench, Tinca tinca"\n1,crème brûlée\n'),
        ("a.csv", "\ufeffsep=;\r\nOurs;\r\n;\r\nName;Nr\r\ntench, Tinca tinca;0\r\ncrème brûlée;1\r\n7 Up;2\r\n;\r\n"),
        ("a.tsv", "id\twnid\tname\n0\tn1\ttench, Tinca tinca\n1\tn2\tcrème brûlée\n2\tn3\t7 Up\n"),
        ("a.json", '\ufeff["tench, Tinca tinca", "crème brûlée", "7 Up"]'),
        ("a.json", '{"id2label": {"2": "7 Up", "0": "tench, Tinca tinca", "1": "crème brûlée"}}'),
        ("a.txt", "['tench, Tinca tinca', 'crème brûlée', '7 Up']\n"),
        ("a.txt", "{0: 'tench, Tinca tinca',\n 1: 'crème brûlée',\n 2: '7 Up'}"),
        ("a.txt", "n01440764 tench, Tinca tinca\nn01443537 crème brûlée\nn01484850 7 Up\n"),
        ("a.json", '{"7 Up": 2, "crème brûlée": 1, "tench, Tinca tinca": 0}'),
        ("a.json", '{"0": ["n1", "tench, Tinca tinca"], "1": ["n2", "crème brûlée"], "2": ["n3", "7 Up"]}'),
    ],
)
def test_forms_that_people_save(tmp_path, name, text):
    assert read(tmp_path, name, text) == NAMES


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.txt", "3\n1\n2\n", ("3", "1", "2")),
        ("a.txt", "label\nsticker\n", ("label", "sticker")),
        ("a.txt", "10 euro\n20 euro\n", ("10 euro", "20 euro")),
        ("a.txt", "0 stars\n5 stars\n", ("0 stars", "5 stars")),
        ("a.txt", "0 stars\n1 stars\n", ("0 stars", "1 stars")),
        ("a.csv", "index,name\n1,7\n0,stop\n", ("stop", "7")),
        ("a.csv", "index,name\n1,30\n0,50\n", ("50", "30")),
    ],
)
def test_names_that_look_like_indices_or_headers(tmp_path, name, text, names):
    assert read(tmp_path, name, text) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n\n", "no class names"),
        ("a.csv", "1,cat\n2,dog\n", "no class 0"),
        ("a.csv", "0,cat\n0,dog\n", "no class 1"),
        ("a.csv", "0,cat\n1,\n", "Class 1 .* not a name"),
        ("a.csv", "cat,chat\ndog,chien\n", "which column"),
        ("a.csv", "id,name\n0,cat\nTotal,1\n", "have an index and some do not"),
        ("a.json", '["cat", ', "not valid JSON"),
        ("a.json", '["cat", null]', "not a name"),
        ("a.json", '{"cat": "dog"}', "must hold a list"),
    ],
)
def test_ambiguous_files_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# Ours\n\ncat\n  # more\ndog\n\n\nred fox\n"),
        ("a.txt", "cat\n\ndog\n\nred fox\n"),
        ("a.txt", "cat, dog,\nred fox\n"),
        ("a.txt", '"cat",\n"dog",\n"red fox",\n'),
        ("a.txt", "cat, dog, red fox,\n"),
        ("a.txt", "```\ncat\ndog\nred\xa0fox\n```\n"),
        ("a.txt", "- cat\n- dog\n- red fox\n"),
        ("a.txt", "1. cat\n2. dog\n3. red fox\n"),
        ("a.csv", "Animal report\n\nLabel\ncat\ndog\nred fox\n"),
        ("a.csv", "# Exported today, by hand\nprompt\ncat\ndog\nred fox\n"),
        ("a.csv", "Report;\n;\nlabel;note\ncat;a\ndog;b\nred fox;\n"),
    ],
)
def test_zero_shot_labels_are_read_without_what_surrounds_them(tmp_path, name, text):
    assert read(tmp_path, name, text, counted=False) == ("cat", "dog", "red fox")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "Animal report\n\ncat\ndog\n", "'Animal report' .* a title"),
        ("a.txt", "Animals\n- cat\n- dog\n", "'Animals' .* a title"),
        ("a.csv", "Animal report\nlabel\ncat\ndog\n", "'label' .* a header"),
        ("a.txt", "labels\ncat\ndog\n", "a header"),
        ("a.txt", "cat\ndog\nBirds:\nhen\n", "'Birds:' .* a heading"),
        ("a.txt", "cat\n#dog\nhen\n", "a comment"),
        ("a.txt", "cat\ndog  # not wolves\n", "a comment"),
        ("a.txt", "cat, dog\nfish, hen\n", "a list"),
        ("a.csv", "index,name\n", "a header"),
        ("a.csv", "label\ncat\ndog\nTotal\n", "a total"),
        ("a.txt", "cat\n\u200b\ndog\n", "not a name"),
    ],
)
def test_a_line_that_may_be_no_zero_shot_label_is_named(tmp_path, name, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, name, text, counted=False)


@pytest.mark.parametrize("names", [NAMES, ("#sunset", "#food"), ("text", "photo"), ("C#", "#", "F#")])
def test_odd_zero_shot_labels_stay_as_they_are(tmp_path, names):
    assert read(tmp_path, "a.txt", "\n".join(names), counted=False) == names


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_name_the_cause(tmp_path, encoding):
    with pytest.raises(BadInput, match="Save it as UTF-8"):
        read(tmp_path, "a.txt", "\n".join(NAMES), encoding)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    names=st.lists(st.text('ab1é ,;|"', min_size=1, max_size=6).map(str.strip).filter(bool), min_size=2, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    shuffle=st.randoms(),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, names, delimiter, shuffle):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = shuffle.sample(list(enumerate(names)), len(names))
        csv.writer(file, delimiter=delimiter).writerows([("index", "name"), *rows])
    assert read_class_names(path) == tuple(names)
