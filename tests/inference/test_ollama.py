"""The Modelfile that is written beside a GGUF file."""

from jaxtrain.inference.ollama import go_template, write_modelfile


def tagged(turns):
    return "".join(f"<{role}>{words}</>" for role, words in turns) + "<assistant>"


def test_the_template_holds_what_stands_between_the_turns():
    """Ollama 0.24 renders templates of this form as transformers renders their originals."""
    assert go_template(tagged) == (
        "{{ if .System }}<system>{{ .System }}</><user>{{ else }}<user>{{ end }}"
        "{{ range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if $last }}</><assistant>{{ else }}</><assistant>{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        "{{ if $last }}{{ else }}</><user>{{ end }}{{ end }}{{ end }}"
    )


def test_a_templates_text_cannot_start_an_action_or_end_the_quotes():
    template = go_template(lambda turns: '{{ .Evil }}"""' + tagged(turns))
    assert r'{{ "\x7b" }}{{ "\x7b" }} .Evil }}{{ "\x22" }}' in template
    assert '"""' not in template


def test_a_template_that_counts_turns_is_left_to_the_user(tmp_path, caplog):
    def numbered(turns):
        return "".join(f"{number}: {words}" for number, (_, words) in enumerate(turns))

    write_modelfile(tmp_path / "a.gguf", numbered, ["</>"])
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    parameters = ['stop """</>"""', "temperature 0", "repeat_penalty 1"]
    assert lines[:-1] == ['FROM "./a.gguf"', *(f"PARAMETER {each}" for each in parameters)]
    assert "Add a TEMPLATE" in caplog.text


def test_a_run_on_long_texts_gets_room_for_them(tmp_path):
    write_modelfile(tmp_path / "a.gguf", tagged, [], context=8292)
    assert "PARAMETER num_ctx 8292\n" in (tmp_path / "Modelfile").read_text()


def test_only_an_unedited_modelfile_of_ours_is_replaced(tmp_path):
    file = tmp_path / "Modelfile"
    for name in ("a.gguf", "b.gguf"):
        write_modelfile(tmp_path / name, tagged, [])
        assert list(tmp_path.iterdir()) == [file]
        assert name in file.read_text()
    ours = file.read_text()
    for theirs in ("FROM llama3", ours + "SYSTEM Be brief\n", ours.replace("<user>", "<u>")):
        file.write_text(theirs)
        write_modelfile(tmp_path / "c.gguf", tagged, [])
        assert file.read_text() == theirs
        assert "c.gguf" in (tmp_path / "c.Modelfile").read_text()


def test_a_second_model_leaves_the_first_its_modelfile(tmp_path):
    for name in ("a.gguf", "b.gguf", "a.gguf"):
        (tmp_path / name).touch()
        write_modelfile(tmp_path / name, tagged, [])
    found = {path.name: path.read_text().split('"')[1] for path in tmp_path.glob("*Modelfile")}
    assert found == {"Modelfile": "./a.gguf", "b.Modelfile": "./b.gguf"}
