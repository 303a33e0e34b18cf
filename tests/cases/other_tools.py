"""A saved model's answers to raw inputs, from the loaders that its users would reach for.

Each takes a folder. Nothing is passed but truncation, and what an export's line asks for.
"""

import json
import re

import jinja2
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_PEFT_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    None: "",
}


def read(file):
    return json.loads(file.read_text())


def is_adapter(folder):
    return (folder / "adapter_config.json").is_file()


def adapted(folder):
    """peft takes labels and decoding from the base, so it is given the adapter's."""
    peft, config = pytest.importorskip("peft"), read(folder / "model_config.json")
    head = {
        key: config[key] for key in config.keys() & {"id2label", "problem_type", "pad_token_id"}
    }
    if "id2label" in head:
        head["id2label"] = {int(index): name for index, name in head["id2label"].items()}
    kind = _PEFT_CLASSES[read(folder / "adapter_config.json")["task_type"]]
    loader = getattr(peft, f"AutoPeftModel{kind}")
    model = loader.from_pretrained(folder, ignore_mismatched_sizes=True, **head).get_base_model()
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def model_of(folder):
    if is_adapter(folder):
        return adapted(folder)
    [name] = read(folder / "config.json")["architectures"]
    return getattr(transformers, name).from_pretrained(folder)


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def pipeline(kind, folder):
    if not is_adapter(folder):
        return transformers.pipeline(kind, str(folder))
    readers = {"tokenizer": transformers.AutoTokenizer}
    if kind == "image-classification":
        return transformers.pipeline(kind, adapted(folder), image_processor=str(folder))
    if kind == "audio-classification":
        readers = {}
    if kind.startswith(("audio", "automatic")):
        readers["feature_extractor"] = transformers.AutoFeatureExtractor
    loaded = {name: reader.from_pretrained(folder) for name, reader in readers.items()}
    return transformers.pipeline(kind, adapted(folder), **loaded)


def _best(found):
    found = [each[0] if isinstance(each, list) else each for each in found]
    return [(each["label"], each["score"]) for each in found]


def classified(folder, texts):
    given = [t if isinstance(t, str) else {"text": t[0], "text_pair": t[1]} for t in texts]
    return _best(pipeline("text-classification", folder)(given, truncation=True))


def seen(folder, pictures):
    return _best(pipeline("image-classification", folder)(pictures))


def on_white(path):
    picture = Image.open(path).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def heard(folder, clips):
    return _best(pipeline("audio-classification", folder)([clip / 32768 for clip in clips]))


def transcribed(folder, clips):
    found = pipeline("automatic-speech-recognition", folder)([clip / 32768 for clip in clips])
    return [each["text"].strip() for each in found]


def tagged(folder, sentences):
    """The tag of each word's first token. The pipeline leaves out those that are `O`."""
    tag, tags = pipeline("token-classification", folder), []
    for words in sentences:
        found = {each["index"]: each["entity"] for each in tag(" ".join(words))}
        owners = tag.tokenizer(" ".join(words)).word_ids()
        tags.append([found.get(owners.index(word), "O") for word in range(len(words))])
    return tags


def answered(folder, pairs, stride):
    model, tokenizer, answers = model_of(folder), tokenizer_of(folder), []
    options = {"truncation": "only_second", "return_overflowing_tokens": True, "stride": stride}
    for question, context in pairs:
        windows, spans = tokenizer(question, context, **options), []
        for index, window in enumerate(windows.encodings):
            names = tokenizer.model_input_names
            output = model(**{name: torch.tensor([windows[name][index]]) for name in names})
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            inside = [place for place, owner in enumerate(window.sequence_ids) if owner == 1]
            spans += [
                (starts[a] + ends[b], context[window.offsets[a][0] : window.offsets[b][1]])
                for a in inside
                for b in inside
                if 0 <= b - a < 30
            ]
        answers.append(max(spans)[1])
    return answers


def filled(folder, texts):
    found = pipeline("fill-mask", folder)(texts, tokenizer_kwargs={"truncation": True})
    return [(best["token"], best["score"]) for best, *_ in found]


def generated(folder, prompts):
    write = pipeline("text-generation", folder)
    found = [write(prompt, truncation=True)[0]["generated_text"] for prompt in prompts]
    return [
        whole.removeprefix(prompt) if isinstance(prompt, str) else whole[-1]["content"]
        for prompt, whole in zip(prompts, found, strict=True)
    ]


def rewritten(folder, texts):
    model, tokenizer = model_of(folder), tokenizer_of(folder)
    given = [tokenizer(text, truncation=True, return_tensors="pt") for text in texts]
    written = [model.generate(**each)[0] for each in given]
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]


def embedded(folder, texts):
    loader = pytest.importorskip("sentence_transformers").SentenceTransformer
    return loader(str(folder), device="cpu").encode(texts).tolist()


def served_by_llama_cpp(server, tokenizer, prompts, most):
    """No file can say how many tokens to write, but the sampling is the file's own."""
    asked = [p if isinstance(p, str) else server.prompt(p) for p in prompts]
    found = [server.ask("/completion", prompt=p, n_predict=most, return_tokens=True) for p in asked]
    return [tokenizer.decode(each["tokens"], skip_special_tokens=True) for each in found]


def rendered_by_modelfile(modelfile, chat):
    """Ollama's few actions that a Modelfile of ours uses, put into Jinja."""
    template = re.search(r'TEMPLATE """(.*?)"""', modelfile, re.DOTALL)[1]
    system = "".join(turn["content"] for turn in chat if turn["role"] == "system")
    actions = {
        "if .System": "{% if system %}",
        ".System": "{{ system }}",
        "range $i, $turn := .Messages": "{% for turn in chat %}",
        "$last := eq (len (slice $.Messages $i)) 1": "",
        'if eq .Role "user"': "{% if turn.role == 'user' %}",
        'else if eq .Role "assistant"': "{% elif turn.role == 'assistant' %}",
        "if $last": "{% if loop.last %}",
        ".Content": "{{ turn.content }}",
        "else": "{% else %}",
        "end": "{% endif %}",
    }
    body = template.removesuffix("{{ end }}")
    source = re.sub(r"\{\{ (.*?) \}\}", lambda action: actions[action[1]], body) + "{% endfor %}"
    return jinja2.Template(source).render(system=system, chat=chat)
