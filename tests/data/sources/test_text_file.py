import pytest

from jaxtrain.data.sources import text_file
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.word_rows import in_sentences
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, opened, written

pytestmark = pytest.mark.core

CERTAIN = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
GUESSED = ["utf-16-le", "utf-16-be", "cp1252"]
TINY = ["Müller", "½", "a,b\nm²,12\n", "the €3 was good\n" * 5, "£5,0\n" * 9, "ação,1\n" * 9]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "_PIECE", 1024)

    def whole_text(content, encoding=None):
        return "".join(text_file.TextFile(File(written(tmp_path, "a", content)), encoding).lines())

    return whole_text


@pytest.mark.parametrize("encoding", CERTAIN)
@pytest.mark.parametrize(
    "text", [*TINY, "the €3 was good", "£5\n" * 9, "#,$\n?,!\n", "x" * 1023 + "é"]
)
def test_tiny_files(read, caplog, text, encoding):
    assert read(text.encode(encoding)) == text
    assert not caplog.text


@pytest.mark.parametrize("encoding", GUESSED)
@pytest.mark.parametrize("text", ["name,city\nJosé,Málaga\nRenée,Köln\n", "a,b\nm²,12\n"])
def test_western_text_needs_no_mark(read, caplog, text, encoding):
    assert read(text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("text", TINY)
def test_windows_1252_is_read_or_refused_but_never_taken_for_utf_16(read, text):
    try:
        assert read(text.encode("cp1252")) == text
    except UserError as error:
        assert "data.encoding" in str(error)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ['[{"name": "José", "age": 30}]', "name,age\rAnn,30\rBob,41\r"])
def test_utf_16_needs_no_line_feed(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_utf_16_that_is_valid_utf_8_too(read):
    text = "жизнь прекрасна и удивительна\n" * 9
    assert read(text.encode("utf-16-le")) == text


@pytest.mark.parametrize("encoding", [*CERTAIN, *GUESSED])
@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.conll"])
@pytest.mark.parametrize("cell", ["£5", "ação", "the€3"])
def test_a_run_of_format_1_reads_its_files_as_it_did(tmp_path, name, cell, encoding):
    text = "t\n" + f"{cell}\n" * 9
    source = opened(written(tmp_path, name, text.encode(encoding))).in_format_1()
    expected = {"a.csv": [cell] * 9, "a.txt": [text], "a.conll": [text.split()]}
    assert column(source, next(iter(source.columns)), "values") == expected[name]


@pytest.mark.parametrize("encoding", ["utf-8", *GUESSED])
@pytest.mark.parametrize("cell", ["£5", "__label__a"])
def test_a_run_of_format_1_finds_its_table_in_a_text_file(tmp_path, cell, encoding):
    content = ("a\tb\n" + f"{cell}\t£5\n" * 9).encode(encoding)
    assert column(opened(written(tmp_path, "a.txt", content)).in_format_1(), "a") == [cell] * 9


@pytest.mark.parametrize("encoding", GUESSED)
def test_a_tagger_of_format_1_reads_a_table_that_a_new_run_refuses(tmp_path, encoding):
    content = ("tokens,tags\n" + "ação,O O\n" * 30).encode(encoding)
    source = in_sentences(opened(written(tmp_path, "a.csv", content)))
    assert column(source.in_format_1(), "tokens") == ["ação"] * 30
    with pytest.raises(UserError, match=r"data\.encoding"):
        len(source)


@pytest.mark.parametrize("encoding", GUESSED)
@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_a_tagger_of_format_1_knows_conll_in_any_encoding(tmp_path, name, encoding):
    content = ("£5\tB-X\n½½\tO\n\n" * 30).encode(encoding)
    source = in_sentences(opened(written(tmp_path, name, content))).in_format_1()
    assert column(source, "tokens", "values") == [["£5", "½½"]] * 30


def test_a_word_of_windows_1252_is_not_refused_for_fitting_utf_16_too(read):
    assert read("Müller".encode("cp1252")) == "Müller"


def test_a_byte_order_mark_is_believed_despite_a_damaged_line(read):
    with pytest.raises(UserError, match="line 51 is not UTF-8"):
        read(("the film was good,1\n" * 50).encode("utf-8-sig") + b"caf\xe9,2\n")


@pytest.mark.parametrize(
    "content",
    ["a,b\nжизнь,1\n".encode("cp1251"), "the café was good,1\n".encode() * 50 + b"\xff,2\n"],
)
def test_what_only_fits_windows_1252_is_not_read_in_silence(read, caplog, content):
    read(content)
    assert "looks wrong, set data.encoding" in caplog.text


@pytest.mark.parametrize("encoding", CERTAIN)
@pytest.mark.parametrize("word", ["жизнь", "हिन्दी", "日本語", "x\u200by", "\x1b[0m"])
def test_other_scripts(read, word, encoding):
    text = f"{word},1\n" * 9
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("before", [1023, 1024, 5000])
def test_the_first_accent_may_come_late(read, before, encoding):
    words = "the film was good,1\n" * 300
    text = words[:before] + "é and more\n" + words[:3000]
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("character", "é語😀")
@pytest.mark.parametrize("before", range(1, 5))
def test_the_sample_ends_with_a_whole_character(read, before, character, encoding):
    text = "x" * before + character * 2000
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("word", ["plain", "naïve"])
def test_a_charset_named_in_the_text_is_only_text(read, word):
    text = f"the page said charset=windows-1252, which is {word}\n"
    assert read(text.encode()) == text


def test_a_stray_nul_does_not_make_it_utf_16(read):
    assert read(b"one\0two and three\n") == "one\0two and three\n"


def test_the_given_encoding_yields_only_to_a_byte_order_mark(read, caplog):
    assert read("Łódź".encode("cp1250"), encoding="cp1250") == "Łódź"
    assert read("é".encode(), encoding="cp1252") == "Ã©"
    for marked in ("utf-8-sig", "utf-16"):
        assert read("Łódź".encode(marked), encoding="cp1250") == "Łódź"
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            ("a\n" + "日本語、です。\n" * 9).encode("shift_jis"),
            "line 2 is not UTF-8.*data.encoding",
        ),
        (("a\n" + "жизнь прекрасна,1\n" * 30).encode("cp1251"), "line 2 is not UTF-8"),
        ("é\n".encode() * 3000 + b"\xff", "line 3001 is not UTF-8"),
        (bytes(5000), "is not text.*data.encoding"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)
