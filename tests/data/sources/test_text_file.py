import pytest

from jaxtrain.data.sources import text_file
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError
from tests.data.sources.reading import written

pytestmark = pytest.mark.core

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "_PIECE", 1024)

    def whole_text(content, encoding=None):
        return "".join(text_file.TextFile(File(written(tmp_path, "a", content)), encoding).lines())

    return whole_text


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize(
    "text", ["Müller", "½", "a,b\nm²,12\n", "the €3 was good\n" * 5, "£5,0\n" * 9, "ação,1\n" * 9]
)
def test_tiny_files(read, caplog, text, encoding):
    assert read(text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("word", ["жизнь", "हिन्दी", "日本語", "x\u200by", "\x1b[0m"])
def test_other_scripts(read, word, encoding):
    text = f"{word},1\n" * 9
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("before", [1023, 1024, 5000])
def test_the_first_accent_may_come_late(read, before, encoding):
    text = "x" * before + "é and more\n" + "x" * 3000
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
        ("a\n日本語、です。".encode("shift_jis"), "line 2 is not UTF-8.*data.encoding"),
        (b"a\n" * 3000 + "жизнь".encode("cp1251"), "line 3001 is not UTF-8"),
        ("é\n".encode() * 3000 + b"\xff", "line 3001 is not UTF-8"),
        (bytes(5000), "is not text"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)
