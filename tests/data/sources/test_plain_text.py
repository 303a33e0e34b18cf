import pytest

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, opened, written


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", '#\tO\n"\tB-X\n\t\n1\tO\n'),
        ("a.tsv", '#\tO\r\n"\tB-X\r\n\r\n1\tO\r\n\r\n'),
        ("a.txt", '-DOCSTART- -X- -X- O\n\n# # I-NP O\n" Q O B-X\n\n\n1 CD O O'),
        ("a.conll", '# id = 1\n# O\n" B-X\n \n# id = 2\n1 O\n'),
        ("a.conll", '1\t#\tO\n2\t"\tB-X\n\n1\t1\tO\n'),
        ("a.conll", '0\t#\tO\n1\t"\tB-X\n\n0\t1\tO\n'),
        ("a.bio", 'O\t#\nB-X\t"\n\nO\t1\n'),
    ],
)
def test_conll(tmp_path, name, content):
    source = opened(written(tmp_path, name, content))
    assert source.layout == "conll"
    assert column(source, "tokens", "values") == [["#", '"'], ["1"]]
    assert column(source, "label", "values") == [["O", "B-X"], ["O"]]


@pytest.mark.parametrize("chunk_rows", [1, 2, 100])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_words_that_look_like_a_word_number_or_a_tag(
    tmp_path, monkeypatch, chunk_rows, is_numbered
):
    monkeypatch.setattr(limits, "CHUNK_ROWS", chunk_rows)
    sentences = [["1", "januari", "2000"], ["O", "ja"], ["1"], ["O"], ["NUM", "CD"]]
    content = "\n".join(
        "".join(f"{n} " * is_numbered + f"{word} Num O\n" for n, word in enumerate(words, 1))
        for words in sentences
    )
    assert column(opened(written(tmp_path, "a.conll", content)), "tokens", "values") == sentences


def test_conll_word_without_its_tag(tmp_path):
    with pytest.raises(UserError, match="line 3 has 1 col"):
        len(opened(written(tmp_path, "a.conll", "a\tO\n\nb\n")))


@pytest.mark.parametrize("text", ["One, two.\n\n\tThree é\n" * 9000, "word " * 30000, "x"], ids=len)
def test_pieces_join_to_the_whole_text(tmp_path, text):
    source = opened(written(tmp_path, "a.txt", text.replace("\n", "\r\n").encode("utf-8-sig")))
    assert source.layout == "text"
    assert "".join(column(source, "text")) == text


def test_excels_unicode_text_is_a_table(tmp_path):
    content = "text\tlabel\r\na\t1\r\nb\t0\r\n".encode("utf-16")
    assert column(opened(written(tmp_path, "a.txt", content)), "label") == ["1", "0"]
