import csv
import gzip
import io
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, contents, opened, written

CLEAN = "name,mass,label\ncafé,1.5,a\nNA,-2,b\nnull,1234.5,a\nNone,NA,b\nx y,,a\n"
EXPECTED = {
    "name": ["café", "NA", "null", "None", "x y"],
    "mass": [1.5, -2, 1234.5, None, None],
    "label": ["a", "b", "a", "b", "a"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "spaces": CLEAN.replace(",", ", "),
    "header spaces": CLEAN.replace("mass", " mass "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "latin-1": CLEAN.encode("latin-1"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "sep line": "sep=;\n" + EUROPEAN,
    "title": "Masses\n\n" + CLEAN,
    "padded title": "Masses,,\n,,\n" + CLEAN,
    "comments": "# Exported: May, 2020, by us\n# Source: lab\n" + CLEAN,
    "details": "Source:,lab\nDate:,2020\n\n" + CLEAN,
    "group names": "Details,Values,\n" + CLEAN,
    "empty rows": CLEAN.replace("b\n", "b\n\n  \n") + ",,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index": "".join(f"{i - 1 if i else ''},{s}\n" for i, s in enumerate(CLEAN.splitlines())),
    "repeated header": CLEAN.replace("null", "name,mass,label\nnull"),
}


@pytest.mark.core
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_file(tmp_path, variant):
    assert contents(opened(written(tmp_path, "a.CSV", VARIANTS[variant]))) == EXPECTED


@pytest.mark.parametrize("seed", range(150))
def test_what_the_csv_module_writes_is_read_back(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(limits, "CHUNK_ROWS", rng.choice([1, 3, 100]))
    pieces = ["word", "é", ",", ";", "\t", "|", '"', "\n", "\r\n", " ", "NA", "'", "#", "7"]
    rows = rng.randint(1, 30)
    expected = {"score": [round(rng.uniform(-5000, 5000), 2) for _ in range(rows)]}
    for name in ["text", "other"][: rng.randint(1, 2)]:
        texts = ("".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(rows))
        expected[name] = [f"{rng.choice(['', chr(34)])}wordy {text}" for text in texts]
    separator, names = rng.choice(",;\t|"), rng.sample(list(expected), len(expected))
    mark = rng.choice(".,")
    typed = expected | {"score": [str(n).replace(".", mark) for n in expected["score"]]}
    text = io.StringIO(rng.choice(["", "A title\r\n", "\r\n"]), newline="")
    text.seek(0, io.SEEK_END)
    writer = csv.writer(
        text, delimiter=separator, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    )
    writer.writerows([names, *zip(*(typed[name] for name in names), strict=True)])
    content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    assert contents(opened(written(tmp_path, "a.csv", content))) == expected


@pytest.mark.parametrize("header", ["name,2019,2020", "0,1,2", "a,,c"])
def test_unusual_names_are_still_a_header(tmp_path, header):
    assert len(opened(written(tmp_path, "a.csv", f"{header}\nx,1.5,2\ny,3,4\n"))) == 2


def test_unbalanced_quotes_in_a_tsv_keep_every_row(tmp_path):
    texts = ['"opens', "plain", 'closes"', '"whole"']
    path = written(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))
    assert column(opened(path), "text") == texts


def test_lines_are_counted_through_quoted_breaks(tmp_path):
    source = opened(written(tmp_path, "a.csv", 'text,label\n"a\nb",007\n\nc,1\n'))
    assert column(source, "text") == ["a\nb", "c"]
    assert column(source, "label") == ["007", "1"]
    assert source.locate(1).endswith("a.csv, line 5")


AMBIGUOUS = [
    ("a\tb\n1.234\t1,5\n", "line 2.*data.decimal", {"decimal": ","}, {"a": [1234]}),
    ("a;b\n1.234;x\n2.500;y\n", "line 2.*data.decimal", {"decimal": ","}, {"a": [1234, 2500]}),
    ('a,b\n"1,234",x\n5,y\n', "line 2.*data.decimal", {"decimal": "."}, {"a": [1234, 5]}),
    ("1.5,x\n2.5,y\n", "line 1.*data.header", {"header": False}, {"column_1": [1.5, 2.5]}),
    (
        "ham\ta\nspam\tb\nham\tc\nham\td\n",
        "data.header",
        {"header": False},
        {"column_2": list("abcd")},
    ),
    ('a,b\n"x,1\ny,2\n', "line 2.*data.quotes", {"quotes": False}, {"a": ['"x', "y"]}),
    ("a,b|c\nx,y|z\n", "data.separator", {"separator": "|"}, {"c": ["z"]}),
    (
        ("a,b\n" + "жизнь прекрасна,1\n" * 30).encode("cp1251"),
        "line 2.*data.encoding",
        {"encoding": "cp1251"},
        {"a": ["жизнь прекрасна"] * 30},
    ),
]


@pytest.mark.parametrize(("content", "message", "options", "expected"), AMBIGUOUS)
def test_ambiguity_names_the_key_that_settles_it(tmp_path, content, message, options, expected):
    path = written(tmp_path, "a.csv", content)
    with pytest.raises(UserError, match=message):
        contents(opened(path))
    assert expected.items() <= contents(opened(path, **options)).items()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n1,x\n2,y,z\n3,x\n", "line 3 has 3 cell"),
        ("a,b\n1,x\n2,y\n3", "line 4 has 1 cell"),
        ("a,b\n1,x\n2,y\nabout 3,x\n4,x\n", "line 4.*'about 3'.*data.categorical"),
        ("a,b\n1,x\n2,y\n1_0,x\n4,x\n", "line 4.*'1_0'"),
        ("a,b\n1,x\ninf,y\n", "line 3.*infinite"),
        ("a;b\n1.5;x\n2,5;y\n", "line 3.*decimal mark"),
        ("a,b\néé,1\n".encode() + b"\xff,2\n", "line 3 is not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
        (b"PK\3\4 a workbook", "not text"),
    ],
)
def test_bad_files_are_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        contents(opened(written(tmp_path, "a.csv", content)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,x\n2,x\n3,x\nfour,y\nfive,y\n", "line 5: 'a' is mostly numbers"),
        ("b,a\nx,1\ny,2\nTotal,3\n", "line 4 starts with 'Total'"),
    ],
)
def test_doubtful_readings_are_said(tmp_path, caplog, content, message):
    contents(opened(written(tmp_path, "a.csv", content)))
    assert message in caplog.text


def test_globs_zips_and_bracketed_names(tmp_path):
    first = written(tmp_path, "part[1].csv", "body_mass,label\n1,a\n")
    written(tmp_path, "part_2.csv", "Label;Body Mass\nb;2\n")
    assert contents(opened(first)) == {"body_mass": [1], "label": ["a"]}
    both = opened(tmp_path / "part*.csv")
    assert contents(both) == {"body_mass": [1, 2], "label": ["a", "b"]}
    assert both.locate(1).endswith("part_2.csv, line 2")
    written(tmp_path, "part3.csv", "body_mass,other\n1,a\n")
    with pytest.raises(UserError, match="same columns"):
        len(opened(tmp_path / "part*.csv"))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("train.csv", CLEAN)
        archive.writestr("test.csv", CLEAN)
    assert contents(opened(tmp_path / "all.zip/train.csv")) == EXPECTED
    with pytest.raises(UserError, match="Name one of them"):
        opened(tmp_path / "all.zip")
    with pytest.raises(UserError, match=r"data.test.*Did you mean 'part_2.csv'"):
        opened(tmp_path / "prat2.csv", "data.test")


def test_fingerprint_follows_content_and_needs_no_parse(tmp_path):
    def fingerprint(name, content):
        return opened(written(tmp_path, name, content)).fingerprint

    assert fingerprint("a.csv", CLEAN) == fingerprint("moved/b.csv", CLEAN)
    assert fingerprint("a.csv", CLEAN) != fingerprint("a.csv", CLEAN + '"unreadable')


@pytest.mark.core
def test_a_wide_table_is_split_in_bulk(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400))
    rows = [",".join(["kind", *(f"p{i}" for i in range(400))])]
    rows += [",".join(["NA", *map(str, row)]) for row in pixels]
    rows[7] = rows[7].rpartition(",")[0] + ","
    source = opened(written(tmp_path, "a.csv", "\r\n".join(rows)))
    (chunk,) = source.chunks(list(source.columns))
    assert hasattr(chunk.cells["p0"], "to_pylist")
    expected = pixels.astype(float)
    expected[6, -1] = np.nan
    np.testing.assert_equal(np.column_stack([chunk.numbers(f"p{i}") for i in range(400)]), expected)
    assert chunk.texts("kind") == ["NA"] * 300
    assert source.locate(299).endswith("line 301")


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 100_000)

    def peak(rows):
        path = written(tmp_path, "a.csv", "text,label\n" + f"{'word ' * 400},1\n" * rows)
        tracemalloc.start()
        try:
            assert sum(map(len, opened(path).chunks(["text"]))) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.5 * peak(1200)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FIELD_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "SMALL_ARCHIVE", 1000)
    with pytest.raises(UserError, match="line 2 is over the limit"):
        len(opened(written(tmp_path, "a.csv", "a,b\n" + "x" * 2000)))
    bomb = b"a,b\n" * 1_000_000
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", bomb)
    for path in (tmp_path / "a.zip", written(tmp_path, "a.csv.gz", gzip.compress(bomb))):
        with pytest.raises(UserError, match="unpacks to more than"):
            len(opened(path))


@pytest.mark.parametrize("pattern", ["fraud{}.csv", "KDD{}+.csv", "contest{}/part.csv"])
def test_a_folders_test_file_is_not_joined_to_its_training_file(tmp_path, pattern):
    for split in ("Train1", "Train2"):
        written(tmp_path, pattern.format(split), CLEAN)
    assert len(opened(tmp_path)) == 2 * len(opened(tmp_path / pattern.format("Train1")))
    written(tmp_path, pattern.format("Test"), CLEAN)
    with pytest.raises(UserError, match="Name one of them"):
        opened(tmp_path)
