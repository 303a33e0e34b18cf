"""What a model is given for each form of conversation, against transformers' own rendering."""

import datetime
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxtrain
from jaxtrain.data.dataset import IGNORE
from jaxtrain.data.encoders import conversation
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.prompts import Prompter
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import (
    CHATML,
    byte_level,
    needs_of,
    prepared,
    prompt_ids,
    rows_of,
    source,
    write_jsonl,
)
from tests.hf.tiny import tiny_folder
from tests.run.runs import assert_same_weights, train, train_until

pd = pytest.importorskip("pandas")

ENDS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_2": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "smollm2": "<|im_end|>",
}
WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_2"]
BAR = "\uff5c"
CONTROL = [
    *("<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>"),
    *(f"<{BAR}{name}{BAR}>" for name in ("User", "Assistant", "end\u2581of\u2581sentence")),
    *sorted(set(ENDS.values())),
]


@cache
def real(name):
    """A model's real template, as trl ships it, on a tokenizer that adds a start token."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    backend = Tokenizer.from_str(byte_level().backend_tokenizer.to_str())
    backend.add_special_tokens(["<|begin_of_text|>", *CONTROL])
    start = ("<|begin_of_text|>", backend.token_to_id("<|begin_of_text|>"))
    backend.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    template = (folder / f"{name}.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start[0], eos_token="<|eos|>", chat_template=template
    )


def encoded(tokenizer, data, **settings):
    return prepared(
        needs_of(tokenizer, max_positions=4096), data, "causal_lm", max_length=4096, **settings
    )


def first(tokenizer, data, **settings):
    return encoded(tokenizer, data, **settings).report.examples[0]


def first_row(name):
    return json.loads(Path(f"chats/{name}.jsonl").read_text().splitlines()[0])


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def random_chats(seed, tools):
    random = np.random.default_rng(seed)
    words = ["fox", "the dog", "é", "user", "a\nb", "{}", "assistant", "0"]

    def text():
        return " ".join(random.choice(words, random.integers(1, 4)))

    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "0"}}}
    for _ in range(12):
        turns = [{"role": "system", "content": text()}] * random.integers(2)
        for _ in range(random.integers(1, 4)):
            question, answer = chat(text(), text())
            used = [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": text()},
            ]
            turns += [question, *used * (random.integers(3) if tools else 0), answer]
        yield {"messages": turns} | ({"tools": first_row("tools")["tools"]} if tools else {})


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("marked", [False, True])
def test_tokens_and_scored_tokens_are_those_of_transformers(name, marked):
    tokenizer, marker = real(f"{name}_training" if marked else name), real(f"{name}_training")
    rows = list(random_chats(0, name in WITH_TOOLS))
    data = encoded(tokenizer, write_jsonl(Path("a.jsonl"), rows)).train
    for row, ids, targets in zip(rows, rows_of(data), rows_of(data, "targets"), strict=True):
        given = {"tools": row.get("tools"), "return_dict": True}
        assert ids == tokenizer.apply_chat_template(row["messages"], **given)["input_ids"]
        theirs = marker.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, **given
        )
        scored = np.array(targets) != IGNORE
        if marked:
            assert scored.tolist() == [bool(flag) for flag in theirs["assistant_masks"]]
            continue
        # The marked twin also scores the line break after a turn, and Qwen3's always reasons.
        ours = tokenizer.decode(np.array(ids)[scored])
        wanted = marker.decode(
            np.array(theirs["input_ids"])[np.array(theirs["assistant_masks"], bool)]
        )
        ours, wanted = (text.replace("<think>\n\n</think>\n\n", "") for text in (ours, wanted))
        assert ours == wanted.replace(f"{ENDS[name]}\n", ENDS[name])


@pytest.mark.parametrize(
    ("name", "turns", "scored"),
    [
        ("sharegpt", chat("Say 0.", "It is 0."), ["It is 0."]),
        ("alpaca", chat("Write the number in words.\n\n0", "zero"), ["zero"]),
        ("parts", chat("Say 0.", "0"), ["0"]),
        ("weight", chat("Say 0.", "No.", "Please.", "0"), ["0"]),
        ("boundary_space", chat("Question: is 0 even?\nAnswer: ", "yes"), ["yes"]),
        ("question_answer", None, None),
    ],
)
@pytest.mark.parametrize("template", ["qwen2_5", "qwen2_5_training"])
def test_each_form_becomes_turns(name, turns, scored, template):
    turns = turns or chat(*first_row(name).values())
    example = first(real(template), f"chats/{name}.jsonl")
    assert example["text"] == real(template).apply_chat_template(turns, tokenize=False)
    expected = [f"{text}<|im_end|>" for text in scored or [turns[1]["content"]]]
    assert [text.rstrip("\n") for text in example["scored"]] == expected


def test_sharegpt_with_a_system_prompt_tools_and_calls():
    row = first_row("tools")
    said = {
        "human": "Tide at port 0?",
        "function_call": '{"name": "tide", "arguments": {"port": "0"}}',
        "observation": "2 m",
        "gpt": "It is 2 m.",
    }
    turns = [{"from": role, "value": text} for role, text in said.items()]
    given = {"conversations": turns, "system": "Be brief.", "tools": json.dumps(row["tools"])}
    same = [{"role": "system", "content": "Be brief."}, *row["messages"]]
    expected = real("qwen2_5").apply_chat_template(same, tools=row["tools"], tokenize=False)
    assert first(real("qwen2_5"), write_jsonl(Path("a.jsonl"), [given]))["text"] == expected


@pytest.mark.parametrize("form", ["csv", "json in csv", "parquet", "frame"])
def test_a_chat_is_the_same_in_any_format(form):
    rows = [
        first_row("tools"),
        first_row("tools_two_rounds") | {"tools": first_row("tools")["tools"]},
    ]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"day": 3}
    frame = data = pd.DataFrame(rows)
    if form == "parquet":
        frame.to_parquet(data := "a.parquet")
    elif form != "frame":
        (frame if form == "csv" else frame.map(json.dumps)).to_csv(data := "a.csv", index=False)
    expected = encoded(real("qwen2_5"), write_jsonl(Path("a.jsonl"), rows)).report.examples
    assert encoded(real("qwen2_5"), data).report.examples == expected


@pytest.mark.parametrize("name", ["tools", "tools_two_rounds", "tools_string_args"])
def test_every_turn_with_a_tool_call_is_scored_to_its_end(name):
    scored = first(real("qwen3"), f"chats/{name}.jsonl")["scored"]
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "0"}}\n</tool_call><|im_end|>'
    assert scored[0] == call and len(scored) == 2 + (name == "tools_two_rounds")
    assert scored[1].endswith("It is 2 m.<|im_end|>")


@pytest.mark.parametrize("template", ["smollm2", "smollm2_training", "gemma3", None])
def test_a_template_that_cannot_write_tool_calls_is_refused(template):
    with pytest.raises(UserError, match=r"tools\.jsonl, line 1: .* chat template"):
        encoded(real(template) if template else byte_level(), "chats/tools.jsonl")


def test_a_turn_that_the_template_would_skip_is_refused():
    rows = [{"messages": [{"role": "narrator", "content": "Dusk."}, *chat("Hello", "Hi")]}]
    with pytest.raises(UserError, match=r"line 1: .* role 'narrator'"):
        encoded(real("qwen2_5"), write_jsonl(Path("a.jsonl"), rows))


def test_reasoning_is_kept_in_the_last_turn_and_counted_elsewhere(caplog):
    tokenizer, thought = real("deepseek_r1_distill"), first_row("think")["messages"]
    example = first(tokenizer, "chats/think.jsonl")
    assert thought[1]["content"] in example["text"] and not caplog.records
    assert example["scored"][0].startswith("Count up twice.\n</think>\n\n2")
    encoded(
        tokenizer,
        write_jsonl(
            Path("a.jsonl"),
            [{"messages": thought + more} for more in ([], chat("And?", "3"), chat("So?", "4"))],
        ),
    )
    assert "leaves reasoning out of 2 of 3 conversations" in caplog.text


@pytest.mark.parametrize("end", ["<|eot_id|>", "<|eos|>"])
def test_rendered_text_gets_no_second_start_or_end_token(end):
    tokenizer = real.__wrapped__("llama3_2")
    tokenizer.eos_token, tokenizer.chat_template = end, tokenizer.chat_template + f"{{# {end} #}}"
    data = encoded(tokenizer, "chats/rendered.jsonl")
    assert data.report.examples[0]["text"] == first_row("rendered")["text"]
    assert tokenizer.convert_tokens_to_ids("<|eot_id|>") in data.encoder.end_ids


@pytest.mark.parametrize("name", ["boundary_newline", "boundary_space"])
def test_a_prompt_and_its_completion_are_tokenised_together(name):
    from tokenizers import SentencePieceBPETokenizer
    from transformers import PreTrainedTokenizerFast

    prompt, completion = first_row(name).values()
    backend = SentencePieceBPETokenizer()
    backend.train_from_iterator(
        [prompt + completion, "a an as at a"] * 9,
        special_tokens=["<unk>", "</s>"],
        show_progress=False,
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>")
    data = encoded(tokenizer, f"chats/{name}.jsonl")
    ids = rows_of(data.train)[0]
    assert ids == [*tokenizer(prompt + completion)["input_ids"], tokenizer.eos_token_id]
    assert data.report.examples[0]["scored"][0].endswith("yes</s>")
    if name == "boundary_space":
        assert prompt_ids(data.encoder, prompt) == ids[:-2]


@pytest.mark.parametrize("kind", ["SentencePieceBPETokenizer", "ByteLevelBPETokenizer"])
def test_no_token_spans_a_join_that_has_no_space(kind):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    prompt, completion = "It took days.", "#Ann left"
    backend = getattr(tokenizers, kind)()
    texts = [prompt + completion, prompt, "\n0#Ann"] * 9
    backend.train_from_iterator(texts, special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>")
    asked = tokenizer(prompt)["input_ids"]
    assert tokenizer(prompt + completion)["input_ids"][: len(asked)] != asked
    Path("rows.jsonl").write_text(json.dumps({"prompt": prompt, "completion": completion}))
    data = encoded(tokenizer, "rows.jsonl")
    assert rows_of(data.train)[0][: len(asked)] == prompt_ids(data.encoder, prompt) == asked
    assert data.report.examples[0] == {
        "text": f"{prompt}{completion}</s>",
        "scored": [f"{completion}</s>"],
    }


@pytest.mark.parametrize("needs", ["pretrained", "learned"])
def test_a_model_with_no_template_gets_the_plain_layout(needs):
    needs = needs_of(byte_level()) if needs == "pretrained" else ModelNeeds("subwords", 300)
    data = prepared(needs, "chats/alpaca.jsonl", "causal_lm")
    [example, *_], prompt = data.report.examples, "Write the number in words.\n\n0"
    assert example["text"] == f"### User:\n{prompt}\n\n### Assistant:\n{example['scored'][0]}"
    assert example["scored"][0] in ("zero<|eos|>", "zero<|endoftext|>")
    asked = prompt_ids(data.encoder, prompt)
    assert rows_of(data.train)[0][: len(asked)] == asked


def test_bad_and_rejected_answers_are_not_learned_unasked(caplog):
    with pytest.raises(UserError, match="line 1: 'label' is False"):
        encoded(real("smollm2"), "chats/rated.jsonl")
    assert len(encoded(real("smollm2"), "chats/rated.jsonl", inputs=["messages"]).train) == 12
    assert "'label' marks some answers as bad" in caplog.text
    with pytest.raises(UserError, match="task: preference"):
        encoded(real("smollm2"), "chats/chosen_rejected.jsonl")
    chosen = first(
        real("smollm2"), "chats/chosen_rejected.jsonl", inputs=["prompt"], target="chosen"
    )
    assert chosen["scored"] == ["Room 0 is on your left.<|im_end|>"]


@pytest.mark.parametrize("task", ["causal_lm", "classification"])
@pytest.mark.parametrize("cell", [[{"speaker": "a", "says": "b"}], [["a", "b"], ["c"]]])
def test_a_nested_value_is_never_made_text(task, cell):
    path = write_jsonl(Path("a.jsonl"), [{"dialog": cell, "label": n % 2} for n in range(4)])
    with pytest.raises(UserError, match="'dialog' holds objects or lists of lists"):
        prepared(needs_of(byte_level(CHATML)), path, task)


@pytest.mark.parametrize(
    ("name", "task"),
    [(name, "causal_lm") for name in ("alpaca", "sharegpt", "question_answer", "rendered", "tools")]
    + [("chosen_rejected", "preference")],
)
def test_init_knows_each_form(cli, name, task):
    cli(f"init chats/{name}.jsonl --out a.yaml")
    assert yaml.safe_load(Path("a.yaml").read_text())["task"] == task


def test_init_refuses_answers_that_are_marked_as_bad(cli):
    assert "'label'" in cli("init chats/rated.jsonl --out a.yaml", status=2)
    assert not Path("a.yaml").exists()


def chat_model(template=CHATML, vocabulary=330):
    tiny_folder(Path("base"), "llama", vocab_size=vocabulary, tie_word_embeddings=False)
    byte_level(template).save_pretrained("base")
    return {
        "task": "causal_lm",
        "model": {"pretrained": "base"},
        "data": {"train": "chats/parts.jsonl"},
        "training": {"steps": 4, "batch_size": 4},
        "logging": {"every": 1, "tensorboard": False},
    }


@pytest.mark.slow
def test_plan_shows_the_first_examples_in_file_order(cli):
    Path("a.yaml").write_text(yaml.safe_dump(chat_model() | {"output": "run"}))
    examples = json.loads(cli("plan --config a.yaml --json"))["examples"]
    assert [example["scored"] for example in examples] == [[f"{n}<|end|>"] for n in range(3)]
    assert examples[1]["text"] == byte_level(CHATML).apply_chat_template(
        chat("Say 1.", "1"), tokenize=False
    )
    assert "assistant\\n⟦0<|end|>⟧" in cli("plan --config a.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_added_tokens_get_rows_and_transformers_stops_where_we_do(lora):
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = byte_level(CHATML)
    run = train("run", {"model.lora": lora}, sections=chat_model(vocabulary=200))
    run.export("whole", "hf")
    model = AutoModelForCausalLM.from_pretrained("whole")
    assert model.get_input_embeddings().num_embeddings == len(tokenizer) > 200
    assert tokenizer.convert_tokens_to_ids("<|end|>") in model.generation_config.eos_token_id
    one = encoded(tokenizer, write_jsonl(Path("a.jsonl"), [{"messages": chat("the fox", "lazy")}]))
    ids, targets = (torch.tensor(rows_of(one.train, name)) for name in ("inputs", "targets"))
    assert ids.max() >= 200
    expected = model(ids, labels=targets).loss.item()
    assert jaxtrain.load("run").evaluate("a.jsonl")["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_template_that_prints_the_date_gives_the_same_tokens_tomorrow(monkeypatch, tmp_path):
    sections = chat_model("{{ strftime_now('%d') }}" + CHATML)
    train("straight", sections=sections)
    train_until(2, "run", sections=sections)

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(days=1)

    monkeypatch.setattr(conversation, "date", Tomorrow)
    train("cached", sections=sections)
    assert_same_weights("cached", "straight")
    monkeypatch.setattr("jaxtrain.data.cache.cache_folder", lambda kind: tmp_path / "empty")
    train("run", sections=sections)
    assert_same_weights("run", "straight")
    train("fresh", sections=sections)
    with pytest.raises(AssertionError):
        assert_same_weights("fresh", "straight")


def test_a_template_whose_last_turn_ends_in_another_token_scores_no_user():
    scored = first(real("olmo3_instruct"), "chats/tools_two_rounds.jsonl")["scored"]
    assert scored[0].endswith("</function_calls><|im_end|>")
    assert scored[1:] == ["It is 2 m.<|im_end|>", "Welcome.<|eos|>"]


def test_the_chosen_answers_alone_keep_alpacas_input():
    row = {"instruction": "Where?", "input": "Japan", "chosen": "a", "rejected": "b"}
    example = first(byte_level(CHATML), write_jsonl(Path("a.jsonl"), [row]), target="chosen")
    assert "Where?\n\nJapan" in example["text"] and example["scored"] == ["a<|end|>"]


def test_arguments_that_were_encoded_twice_are_an_object():
    row = first_row("tools_string_args")
    call = row["messages"][1]["tool_calls"][0]["function"]
    call["arguments"] = json.dumps(call["arguments"])
    twice = first(real("qwen2_5"), write_jsonl(Path("a.jsonl"), [row]))
    assert twice == first(real("qwen2_5"), "chats/tools_string_args.jsonl")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        *((name, "qwen2_5") for name in ("alpaca", "sharegpt", "think", "tools", "weight")),
        *((name, None) for name in ("alpaca", "boundary_newline", "boundary_space", "weight")),
        ("tools_two_rounds", "llama3_2"),
    ],
)
def test_a_row_is_asked_as_it_was_trained(name, template):
    data = encoded(real(template) if template else byte_level(), f"chats/{name}.jsonl")
    prompter = Prompter(data.encoder.inputs)
    prompts = list(prompter.scored(data.train))
    assert [p.ids for p in prompter.read(source(f"chats/{name}.jsonl"))] == [p.ids for p in prompts]
    examples = zip(prompts, rows_of(data.train), rows_of(data.train, "targets"), strict=True)
    for prompt, ids, targets in examples:
        start = len(prompt.ids)
        assert ids[:start] == prompt.ids and targets[start - 1] == IGNORE != targets[start]
        assert prompter.answer(prompt, ids[start:]).strip() == prompt.reference


def test_parts_and_weights_are_read_as_llama_factory_writes_them(tmp_path):
    def examples(rows, task="causal_lm"):
        path = write_jsonl(tmp_path / "chats.jsonl", rows)
        return prepared(needs_of(byte_level(CHATML)), path, task).report.examples

    def turns(*said, kind="text"):
        return [
            {"role": role, "content": [{"type": kind, "value": text}], "loss_weight": weight}
            for role, (text, weight) in zip(["user", "assistant"] * 2, said, strict=False)
        ]

    [shown] = examples([{"messages": turns(("Say 0.", 0), ("No.", 0), ("Please.", 0), ("0", 1.0))}])
    assert "No." in shown["text"] and shown["scored"] == ["0<|end|>"]
    sides = {f"{side}_messages": turns(("Say.", 0), (side, 1)) for side in ("chosen", "rejected")}
    [shown] = examples([sides], "preference")
    assert (shown["scored"], shown["rejected"]["scored"]) == (
        ["chosen<|end|>"],
        ["rejected<|end|>"],
    )
    with pytest.raises(UserError, match="a part of type 'image_url'"):
        examples([{"messages": turns(("cat.png", 0), ("A cat.", 1), kind="image_url")}])
