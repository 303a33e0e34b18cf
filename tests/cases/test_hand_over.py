"""In every form in which a model leaves, other tools give the run's answers to raw inputs."""

import contextlib
import csv
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
import soundfile
from scipy.special import expit, softmax

import jaxtrain
from jaxtrain.inference.push import public_files
from jaxtrain.run_dir.folder import RunDir
from tests.cases import other_tools as tools
from tests.cases.conftest import INPUTS
from tests.data.encoders.helpers import prompt_ids, rows_of
from tests.hf import encoder_decoders, tiny
from tests.inference import models
from tests.inference.llama_cpp import serving
from tests.released import replay
from tests.run.runs import on_devices, settings, train, write_config

pytestmark = pytest.mark.slow

LONG = "a film that runs on and on, far past the length that was trained on, and ends so well"
TEXTS = ["good", "no, not good at all", LONG, LONG[::-1], "bad 1", "it is what it is"]
PAIRS = [*zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True)]
CLASSES = ["low", "middle", "high"] * 2
NUMBERS = [100.0, 250.0, 30.0, 900.0, 410.0, 5.0]
SENTENCES = [text.replace(",", "").split() for text in ("Ann left", "we saw Bo", "to Cy we go")]
TAGS = [["B-PER" if word.istitle() else "O" for word in words] for words in SENTENCES]
QUESTIONS = [("who", "ann ran"), ("what", LONG), ("how", "so very well")]
MASKED = ["a <mask> one", f"<mask> {LONG}"]
ASKED = [[{"role": "user", "content": text}] for text in ("Say it", "What is 12?", LONG)]
SAID = [" in in in in words", " it is it is", " x x x x x x x x x x x x x x"]
CHATS = [[*q, {"role": "assistant", "content": a}] for q, a in zip(ASKED[:2], SAID, strict=False)]
CLIPS = [np.int16(9000 * np.sin(np.arange(n) * n / 3e4)) for n in (15000, 9000, 4000)]
PICTURES = sorted((INPUTS / "images" / "black_on_clear").glob("*/*.png"))
DATED = "{{ strftime_now('%Y %j') }}" + models.TURNS
MOST = 10
MEDDLING = {
    "do_sample": True,
    "temperature": 5.0,
    "num_beams": 3,
    "repetition_penalty": 9.0,
    "no_repeat_ngram_size": 2,
    "length_penalty": -3.0,
    "min_new_tokens": 9,
    "max_length": 12,
    "forced_eos_token_id": 7,
}
"""A checkpoint's own decoding, none of which a run is scored with."""


def edit(file, **changes):
    file.write_text(json.dumps(tools.read(file) | changes))


def base(family, head=None, tokenizer=None, **changes):
    def write(folder):
        tiny.tiny_folder(folder, family, head, **changes)
        if tokenizer:
            edit(folder / "tokenizer_config.json", **tokenizer)

    return write


def llama(template=models.TURNS):
    def write(folder):
        model, tokenizer = models.random_model("llama", **ONE), models.tokenizer("llama3", template)
        # llama.cpp's server fails on half a character.
        pieces = [tokenizer.decode([token]) for token in range(models.ROWS)]
        model.lm_head.weight.data[[not (piece and piece.isascii()) for piece in pieces]] = 0
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        edit(folder / "generation_config.json", **MEDDLING)
        edit(folder / "tokenizer_config.json", model_max_length=16)

    return write


def ending_in_padding(folder):
    tiny.tiny_folder(folder, "gpt2", n_layer=1, pad_token_id=0)
    tokenizer = tiny.tiny_tokenizer("gpt2")
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(folder)
    assert tools.tokenizer_of(folder)("a").input_ids[-1] == 0


def encoder_decoder(family, **changes):
    def write(folder):
        encoder_decoders.folder_of(folder, family, **changes)
        edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
        edit(folder / "generation_config.json", **MEDDLING)

    return write


def recordings(**columns):
    for index, clip in enumerate(CLIPS):
        soundfile.write(f"{index}.wav", clip, 16_000)
    return {"audio": [str(Path(f"{i}.wav").absolute()) for i in range(len(CLIPS))], **columns}


def likeliest(run, rows):
    odds = run.predict(rows, probabilities=True)
    return [(run.summary["labels"][row.argmax()], row.max()) for row in odds]


def values(name):
    return lambda run, rows: [(name, value) for value in run.predict(rows)]


def predicted(run, rows):
    return np.asarray(run.predict(rows), object).tolist()


def at_the_mask(run, _):
    predictor = run._predictor
    ids = rows_of(predictor.encode(predictor.open({"text": MASKED}, "data"), False)[0], "inputs")
    logits = np.asarray(tiny.forward(predictor.module(), tiny.padded(ids, 24)))
    mask = predictor.encoder.inputs.tokens.mask_id
    odds = softmax([logits[row, own.index(mask)] for row, own in enumerate(ids)], axis=-1)
    return [(row.argmax(), row.max()) for row in odds]


class Case(NamedTuple):
    base: Callable
    config: dict
    rows: dict | Callable
    ours: Callable
    theirs: Callable
    raw: list
    """What the other tool is given."""
    line: str = ""
    """What the export says, where no file can carry a step. `raw` or `theirs` then takes it."""
    from_logits: Callable | None = None
    """Gives the answers from StableHLO's outputs, if it has one for each row."""


def classifier(base, rows, raw, config=None, line="", theirs=tools.classified, odds=softmax):
    def best(run, outputs):
        return [(run.summary["labels"][row.argmax()], odds(row).max()) for row in outputs]

    return Case(base, config or {}, rows, likeliest, theirs, raw, line, best)


def regressor(base, config, theirs, line=""):
    def named(run, outputs):
        return [("label", value) for value in outputs[:, 0]]

    rows, config = {"text": TEXTS, "label": NUMBERS}, {"task": "regression", **config}
    return Case(base, config, rows, values("label"), theirs, TEXTS, line, named)


def writer(base, rows, prompts, task="causal_lm", given=None, line=""):
    def ours(run, _):
        return run.predict({"prompt": prompts})

    config = {"task": task, "data.max_length": 56, "generation.max_new_tokens": MOST}
    config |= {"generation.samples": 0, "training.steps": 40, "optimizer.learning_rate": 0.02}
    if given is None:
        return Case(base, config, rows, ours, tools.generated, prompts, line)

    def theirs(folder, raw):
        return [answer.removeprefix(" ") for answer in tools.generated(folder, raw)]

    return Case(base, config, rows, ours, theirs, given, line)


def tagger(base):
    rows, config = {"tokens": SENTENCES, "label": TAGS}, {"task": "token_classification"}
    config |= {"training.steps": 1, "optimizer.learning_rate": 1e-4}  # So its tags stay varied.
    return Case(base, config, rows, predicted, tools.tagged, SENTENCES, "over 24 tokens in pieces")


LEFT = {"truncation_side": "left"}
ONE = {"num_hidden_layers": 1}
TEXT = {"text": TEXTS, "label": CLASSES}
PAIRED = {"a": TEXTS, "b": [second for _, second in PAIRS]}
CASES = {
    "text": classifier(base("distilbert", n_layers=1), TEXT, TEXTS),
    "pairs, cut from the left": classifier(
        base("bert", tokenizer=LEFT | {"tokenizer_class": "PreTrainedTokenizerFast"}, **ONE),
        PAIRED | {"label": CLASSES},
        PAIRS,
        {"data.inputs": ["a", "b"]},
    ),
    "several labels": classifier(
        base("roberta", **ONE),
        {"text": TEXTS, "label": [["a"], ["a", "b"], ["c"]] * 2},
        TEXTS,
        odds=expit,
    ),
    "a decoder that pads with its last token": classifier(ending_in_padding, TEXT, TEXTS),
    "columns beside text": classifier(
        base("bert", **ONE),
        {"n": [1, 2, 3], "t": ["good", "bad", "so"], "label": CLASSES[:3]},
        ["n: 1; t: good", "n: 2; t: bad", "n: 3; t: so"],
        {"data.inputs": ["n", "t"]},
        "as one text, 'n: ...; t: ...'",
    ),
    "transparent images": classifier(
        base("vit", **ONE),
        str(INPUTS / "images" / "black_on_clear"),
        [tools.on_white(path) for path in PICTURES],
        {"data.max_length": None},
        "shows transparent pixels on white",
        tools.seen,
    ),
    "sounds": classifier(
        base("whisper", encoder_layers=1),
        lambda: recordings(label=CLASSES[:3]),
        CLIPS,
        {"data.max_length": None},
        "cuts a clip of over 1 s into pieces",
        tools.heard,
    ),
    "regression": regressor(base("gpt2", n_layer=1), {}, tools.classified),
    "log1p": regressor(
        base("bert", **ONE),
        {"data.target_transform": "log1p"},
        lambda *asked: [("label", np.expm1(value)) for _, value in tools.classified(*asked)],
        "Apply expm1",
    ),
    "tags": tagger(base("roberta", **ONE)),
    "tags, by a tokenizer of several steps": tagger(llama()),
    "questions": Case(
        base("bert", tokenizer=LEFT, **ONE),
        {"task": "question_answering"},
        dict(zip(("question", "context"), map(list, zip(*QUESTIONS, strict=True)), strict=True))
        | {"answers": ["ann", "film", "well"]},
        predicted,
        functools.partial(tools.answered, stride=8),
        QUESTIONS,
        "return_overflowing_tokens=True and stride=8",
    ),
    "masked": Case(
        base("roberta", **ONE),
        {"task": "masked_lm"},
        {"text": TEXTS},
        at_the_mask,
        tools.filled,
        MASKED,
    ),
    "running text": writer(llama(), {"text": ["Say it" + SAID[0], SAID[2]]}, ["Say it", LONG]),
    "completions": writer(
        llama(template=None),
        {"prompt": ["Say it ", "What is "], "completion": [SAID[0][1:], SAID[1][1:]]},
        ["Say it ", "What is "],
        given=["Say it", "What is"],
        line="Leave off a prompt's last space",
    ),
    "chat": writer(llama(template=DATED), {"messages": CHATS}, ASKED),
    "chat with no template": writer(llama(template=None), {"messages": CHATS}, ASKED),
    "preference": writer(
        llama(),
        {"prompt": ASKED[:2], "chosen": SAID[:2], "rejected": ["No", "x"]},
        ASKED,
        "preference",
    ),
    "seq2seq": Case(
        encoder_decoder("t5", num_layers=1, num_decoder_layers=1),
        {"task": "seq2seq", "data.prefix": "do: ", "data.max_target_length": 25}
        | {"generation.beams": 2, "generation.samples": 0, "training.steps": 30},
        {"text": TEXTS, "target": ["aaaa aaaa", "b" * 30, "abab abab"] * 2},
        predicted,
        tools.rewritten,
        [f"do: {text}" for text in TEXTS],
        "Put 'do: ' before each text",
    ),
    "embedding": Case(
        base("bert", tokenizer=LEFT, **ONE),
        {"task": "embedding"},
        {"anchor": PAIRED["a"], "positive": PAIRED["b"]},
        lambda run, _: run.predict({"anchor": TEXTS}).tolist(),
        tools.embedded,
        TEXTS,
        from_logits=lambda _, vectors: vectors.tolist(),
    ),
    "speech": Case(
        encoder_decoder("whisper", encoder_layers=1, decoder_layers=1),
        {"task": "speech_recognition", "data.language": "fr", "data.max_length": None}
        | {"generation.samples": 0, "training.steps": 30},
        lambda: recordings(sentence=["la la la", "non non ?", "oui"]),
        predicted,
        tools.transcribed,
        CLIPS,
        "joins their transcripts",
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A case's run, with or without LoRA, and its answers."""

    @functools.cache
    def once(name, has_lora):
        case, folder = CASES[name], tmp_path_factory.mktemp("case")
        case.base(folder / "start")
        model = {"pretrained": str(folder / "start"), "lora": {"rank": 4} if has_lora else None}
        usual = {"model": model, "training.steps": 3, "training.batch_size": 4}
        usual |= {"optimizer.learning_rate": 0.01, "data.max_length": 24}
        with contextlib.chdir(folder), on_devices(1):
            rows = case.rows() if callable(case.rows) else case.rows
            data = {"data.train": rows} if isinstance(rows, str) else {}
            given = {} if data else {"train": rows}
            run = train(folder / "run", usual | data | case.config, **given)
            answers = case.ours(run, rows)
        assert len({str(answer) for answer in answers}) > 1
        return run, answers

    return once


def forms():
    for name, case in CASES.items():
        task = case.config.get("task")
        for form in ("model", "hf", "LoRA model", "LoRA peft", "LoRA hf"):
            yield pytest.param(name, form)
        if task in ("causal_lm", "preference"):
            for form in ("gguf", "LoRA gguf"):
                yield pytest.param(name, form, marks=pytest.mark.llama_cpp)
        if task not in ("seq2seq", "speech_recognition"):
            yield pytest.param(name, "stablehlo")


def assert_same(theirs, ours):
    for found, wanted in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        is_number = isinstance(wanted, float | np.floating)
        assert found == (pytest.approx(wanted, rel=1e-4, abs=2e-5) if is_number else wanted)


@pytest.mark.parametrize(("name", "form"), list(forms()))
def test_the_other_tool_gives_our_answers(trained, name, form, caplog):
    case, format = CASES[name], form.removeprefix("LoRA ")
    run, ours = trained(name, "LoRA" in form)
    out = run.folder / "model" if format == "model" else Path("out").absolute()
    caplog.clear()
    if format != "model":
        with on_devices(1):
            run.export(out, format)
    if format == "stablehlo":
        return check_stablehlo(case, run, out, ours)
    if format == "gguf":
        with serving(out) as server:
            tokenizer = tools.tokenizer_of(run.folder / "model")
            theirs = tools.served_by_llama_cpp(server, tokenizer, case.raw, MOST)
        theirs = [answer.removeprefix(" " * bool(case.line)) for answer in theirs]
    else:
        theirs = case.theirs(out, case.raw)
    assert_same(theirs, ours)

    if format == "model":
        said = public_files(RunDir(run.folder), out, "ada/model")["README.md"].decode()
        said = said.partition("## In other tools")[2]
    else:
        said = "\n".join(r.message for r in caplog.records if r.name.endswith("differences"))
    is_adapter = form in ("LoRA model", "LoRA peft")
    assert ("--format hf" in said) == is_adapter
    assert case.line in said and bool(said) == bool(case.line or is_adapter)


def check_stablehlo(case, run, file, ours):
    """It takes ids, pixels or samples. For each token it gives logits, as the saved model does."""
    served, folder = jax.export.deserialize(bytearray(file.read_bytes())), run.folder / "model"
    length = served.in_avals[0].shape[1]
    if case.raw is CLIPS:
        given = [np.stack([np.pad(clip, (0, length - len(clip))) for clip in CLIPS])]
    elif case.theirs is tools.seen:
        processor = tools.pipeline("image-classification", folder).image_processor
        pixels = processor(case.raw, do_rescale=False, do_normalize=False).pixel_values
        given = [np.moveaxis(np.uint8(pixels), 1, -1)]
    else:
        tokenizer = tools.tokenizer_of(folder)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        raw = case.raw if case.from_logits or case.raw is QUESTIONS else TEXTS
        options = {"padding": "max_length", "max_length": length, "return_token_type_ids": True}
        encoded = tokenizer(raw, truncation=True, padding_side="right", **options)
        names = ["input_ids", "attention_mask", "token_type_ids"][: len(served.in_avals)]
        given = [np.int32(encoded[name]) for name in names]
    outputs = np.asarray(served.call(*given))
    if case.from_logits:
        return assert_same(case.from_logits(run, outputs), ours)
    arguments = dict(zip(names, (tools.torch.tensor(x).long() for x in given), strict=True))
    logits, is_real = tiny.logits_of(tools.model_of(folder)(**arguments)).detach(), given[1] > 0
    np.testing.assert_allclose(outputs[is_real], logits.numpy()[is_real], atol=2e-4)


@pytest.mark.parametrize(("file", "side"), [("start", "right"), ("end", "left")])
def test_a_long_text_is_cut_where_its_tokenizer_cuts_and_the_length_is_saved(file, side):
    base("distilbert", tokenizer={"truncation_side": side}, n_layers=1)(Path("start"))
    data = {"train": f"texts/verdict_at_{file}.csv", "max_length": 12}
    changes = {"model": {"pretrained": "start"}, "data": data, "training.steps": 60}
    run = train("run", changes | {"optimizer.learning_rate": 0.02})
    with Path(data["train"]).open() as stream:
        texts, labels = map(list, zip(*[*csv.reader(stream)][1:], strict=True))
    with on_devices(1):
        assert list(run.predict(data["train"])) == labels
    assert [label for label, _ in tools.classified(run.folder / "model", texts)] == labels


def test_a_run_of_the_release_goes_on_cutting_from_the_right_and_is_exported_so():
    replay.unpack("bert", ".")
    edit(Path("run/model/tokenizer_config.json"), **LEFT)
    with on_devices(1):
        run = jaxtrain.load("run")
        ours = likeliest(run, {"premise": PAIRED["a"], "hypothesis": PAIRED["b"]})
        run.export("out", "hf")
    assert_same(tools.classified(Path("out"), PAIRS), ours)
    pushed = public_files(RunDir(run.folder), run.folder / "model", "ada/model")
    for saved in (pushed["tokenizer_config.json"], Path("out/tokenizer_config.json").read_text()):
        saved = json.loads(saved)
        assert (saved["model_max_length"], saved["truncation_side"]) == (16, "right")


def test_a_chat_adapter_of_the_release_is_exported_with_its_decoding():
    replay.unpack("llama_lora", ".")
    chat = [{"role": "user", "content": "red sky"}]
    with on_devices(1):
        run = jaxtrain.load("run")
        ours = run.generate(chat, max_new_tokens=MOST)
        run.export("out", "hf")
    saved = tools.read(Path("out/generation_config.json"))
    assert (saved["do_sample"], saved["max_new_tokens"]) == (False, 100)
    edit(Path("out/generation_config.json"), max_new_tokens=MOST)  # It has few positions.
    assert tools.generated(Path("out"), [chat]) == [ours]


def test_roberta_tags_every_sentence_in_transformers_too():
    rows = [*map(json.loads, Path("texts/ner_words.jsonl").read_text().splitlines())]
    sentences, tags = ([row[key] for row in rows] for key in ("tokens", "ner_tags"))
    texts = [" ".join(words) for words in sentences]
    tokenizer = tiny.tiny_tokenizer("roberta").train_new_from_iterator(texts, 400)
    tiny.tiny_folder(Path("start"), "roberta", vocab_size=400, **ONE)
    tokenizer.save_pretrained("start")
    changes = {"task": "token_classification", "model": {"pretrained": "start"}}
    changes |= {"data.train": "texts/ner_words.jsonl", "training.steps": 60}
    train("run", changes | {"optimizer.learning_rate": 0.02})
    assert tools.tokenizer_of("run/model").add_prefix_space
    assert tools.tagged(Path("run/model"), sentences) == tags and len(tags) == 120


def test_a_cross_encoder_gives_a_regressions_own_units():
    library = pytest.importorskip("sentence_transformers")
    tiny.tiny_folder(Path("start"), "bert", **ONE)
    rows = {"sentence1": TEXTS, "sentence2": [second for _, second in PAIRS], "label": NUMBERS}
    changes = {"task": "regression", "model": {"pretrained": "start"}, "training.steps": 1}
    with on_devices(1):
        ours = train("run", changes, train=rows).predict(rows)
    np.testing.assert_allclose(library.CrossEncoder("run/model").predict(PAIRS), ours, rtol=1e-3)


def test_a_tokenizer_that_will_not_add_the_space_gets_a_line(caplog):
    models.random_model("qwen2", **ONE).save_pretrained("start")
    models.tokenizer("qwen").save_pretrained("start")
    edit(Path("start/tokenizer_config.json"), tokenizer_class="Qwen2Tokenizer")
    changes = {"task": "token_classification", "model": {"pretrained": "start"}}
    run = train("run", changes | {"training.steps": 1}, train={"tokens": SENTENCES, "label": TAGS})
    with on_devices(1):
        run.export("out", "hf")
    assert "with a space before each, and is_split_into_words=True" in caplog.text


def test_a_tokenizer_that_would_end_a_prompt_gets_a_line(caplog):
    ending_in_padding(Path("start"))
    changes = {"task": "causal_lm", "model": {"pretrained": "start"}, "training.steps": 1}
    with on_devices(1):
        train("run", changes, train={"text": TEXTS}).export("out", "hf")
    assert "Take that off a prompt's ids" in caplog.text


def test_the_closing_line_says_how_to_hand_over_an_adapter(cli, caplog):
    CASES["text"].base(Path("start"))
    changes = {"model": {"pretrained": "start", "lora": {}}, "training.steps": 1}
    write_config(".", settings("my run", changes | {"data.train": "texts/verdict_at_end.csv"}))
    last = cli("train --config config.yaml").splitlines()[-1]
    assert last.endswith("jaxtrain export 'my run' --format hf --out FOLDER")
    caplog.clear()
    with caplog.at_level("INFO", "jaxtrain"), on_devices(1):
        jaxtrain.train("config.yaml")
    assert caplog.messages[-1] == last


def test_the_saved_decoding_is_all_the_runs_own(trained):
    def saved(name):
        return tools.read(trained(name, False)[0].folder / "model" / "generation_config.json")

    ends = tools.tokenizer_of(trained("chat", False)[0].folder / "model")("</s><over>").input_ids
    greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": MOST}
    assert saved("chat") == greedy | {"bos_token_id": 1, "eos_token_id": ends[-2:]}
    assert (saved("seq2seq")["num_beams"], saved("seq2seq")["max_new_tokens"]) == (2, 25)
    speech = {"language": "fr", "task": "transcribe", "max_new_tokens": tiny.POSITIONS - 4}
    ends = {"eos_token_id": [encoder_decoders.END]}
    assert saved("speech") == encoder_decoders.GENERATION | greedy | speech | ends


def test_a_templates_date_stays_that_of_training(trained):
    run, _ = trained("chat", False)
    today = run._predictor.encoder.inputs.today.strftime("%Y %j")
    saved = tools.tokenizer_of(run.folder / "model").chat_template
    assert saved == DATED.replace("strftime_now('%Y %j')", repr(today))


def test_settings_that_the_user_has_edited_are_exported_as_they_are(trained):
    shutil.copytree(trained("chat", False)[0].folder, "run")
    edit(Path("run/model/generation_config.json"), max_new_tokens=77)
    with on_devices(1):
        jaxtrain.load("run").export("out", "hf")
    assert tools.read(Path("out/generation_config.json"))["max_new_tokens"] == 77


@pytest.mark.parametrize("name", ["chat with no template", "completions", "chat"])
def test_the_modelfile_prompts_and_decodes_as_the_run_does(trained, name):
    run, _ = trained(name, False)
    with on_devices(1):
        run.export("out.gguf", "gguf")
    modelfile, encoder = Path("Modelfile").read_text(), run._predictor.encoder
    longer = [{"role": "system", "content": "Be brief"}, *models.CHAT]
    for chat in [ASKED[0]] + [longer] * (name != "completions"):
        prompt = tools.rendered_by_modelfile(modelfile, chat)
        ids = tools.tokenizer_of(run.folder / "model")(prompt).input_ids
        assert ids[name == "chat" :] == prompt_ids(encoder, chat)
    wanted = ['stop """</s>"""', "temperature 0", "repeat_penalty 1", f"num_predict {MOST}"]
    assert {f"PARAMETER {line}" for line in wanted} <= {*modelfile.splitlines()}
