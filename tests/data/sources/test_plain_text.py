import pytest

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
    ],
)
def test_conll(tmp_path, name, content):
    source = opened(written(tmp_path, name, content))
    assert source.layout == "conll"
    assert column(source, "tokens", "values") == [["#", '"'], ["1"]]
    assert column(source, "label", "values") == [["O", "B-X"], ["O"]]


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
