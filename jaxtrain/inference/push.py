"""Uploads a run's model to the Hugging Face Hub in one commit, with no local path or secret."""

import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from jaxtrain.checkpoints.ownership import DONE, SEAL, changed_files, sealed_files
from jaxtrain.config.schema import settings_in_force
from jaxtrain.data.encoders.encoder import FILE_NAME as PREPROCESSING
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf import files
from jaxtrain.hf.adapter import ADAPTER_WEIGHTS, MODEL_CONFIG, Adapter
from jaxtrain.hf.families import timm
from jaxtrain.hf.sentence_files import SENTENCE_FILES
from jaxtrain.inference.differences import differences
from jaxtrain.inference.signed import is_unedited, sign
from jaxtrain.run_dir.as_scored import scored_files
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import CARD, ModelCard, RunRecord
from jaxtrain.run_dir.snapshot import Snapshot

logger = logging.getLogger(__name__)

_README, _COMMENT = "README.md", "<!-- {} -->"
_LOCAL = "(local)"
"""Stands for a path."""

_SETTINGS = {
    files.CONFIG,
    files.ADAPTER_CONFIG,
    files.GENERATION_CONFIG,
    files.IMAGE_PROCESSOR,
    files.TOKENIZER_CONFIG,
    MODEL_CONFIG,
    "processor_config.json",
    "special_tokens_map.json",
}
"""Files in which other libraries leave notes of where things were."""
MODEL_FILES = {
    *_SETTINGS,
    *files.VOCABULARIES,
    *SENTENCE_FILES,
    files.WEIGHTS,
    ADAPTER_WEIGHTS,
    CARD,
    PREPROCESSING,
    *files.MULTIMODAL_PROCESSOR,
    "added_tokens.json",
    files.CHAT_TEMPLATE,
    files.NORMALIZER,
}
_PRIVATE_KEY = re.compile(
    r"(.*_)?(file|path|dir|folder|url|password|secret)|((use_)?auth_|hf_)?token"
)
_MODELS_OWN_KEY = re.compile(r"id2label|label2id|chat_template|.*_tokens?(_decoder)?")
_PLACE = re.compile(r"~?/[^/\s]+/|\.\.?/|[A-Za-z]:\\|\w+://")
_PUBLIC_DATA = re.compile(
    r"(sklearn:\w+|hf:\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?|tfds:\w[\w.:]*)(@[^/]*)?"
)
_SECRET = re.compile(rb"\bhf_[A-Za-z0-9]{30,}|://[^/\s:@\"]+:[^/\s@\"]+@")
_GET_A_TOKEN = (
    "Create a token with write access at https://huggingface.co/settings/tokens, and set the "
    "environment variable HF_TOKEN to it. On Colab or Kaggle, add it under Secrets and run the "
    "notebook's set-up cell again."
)


def push(run: Snapshot, folder: Path, repository: str, public: bool) -> str:
    """Returns the model's address."""
    _check_name(repository)
    if not (token := get_token()):
        raise UserError(f"push needs a Hugging Face token, and none is set. {_GET_A_TOKEN}")
    step = ModelCard.read(folder).step
    found = public_files(run, folder, repository)
    _check_for_secrets(found, [token, str(run.original(folder)), str(run.original(run.base))])

    hub = HfApi(token=token)
    with _explained(repository):
        commit, held = _open(hub, repository, public)
        if _README in held and _has_edited_card(hub, repository, commit):
            logger.warning("Its %s was not written by push, or was edited, so it is kept.", _README)
            del found[_README]
        # An adapter's files beside a whole model's would be loaded in its place.
        stale = sorted((held & MODEL_FILES) - found.keys())
        hub.create_commit(
            repository,
            [
                *(CommitOperationAdd(name, file) for name, file in found.items()),
                *(CommitOperationDelete(name) for name in stale),
            ],
            commit_message=f"Upload the model of step {step} with jaxtrain",
            parent_commit=commit,
        )
    logger.info("Pushed to %s, which is %s.", repository, "public" if public else "private")
    return f"{hub.endpoint}/{repository}"


def _check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
        is_valid = "/" in repository
    except errors.HFValidationError:
        is_valid = False
    if not is_valid:
        raise UserError(
            "Name the repository as OWNER/NAME, such as ada/my-model: your user or organisation, "
            "then letters, digits, '-', '_' and '.'."
        )


def _open(hub: HfApi, repository: str, public: bool) -> tuple[str | None, set[str]]:
    """Creates the repository, or checks that it may be written. Gives its commit and files."""
    try:
        hub.create_repo(repository, private=not public)
        return None, set()
    except errors.HfHubHTTPError as error:
        # A token may be allowed to write a repository, and not to create one.
        if error.response.status_code not in (403, 409) or not hub.repo_exists(repository):
            raise
    about = hub.model_info(repository)
    held = {file.rfilename for file in about.siblings or ()}
    if not about.private and not public:
        raise UserError(
            f"{repository} exists and is public, so nothing was uploaded. Add --public to let "
            "anyone see this model, or choose another name."
        )
    if about.private and public:  # That would publish its history too.
        raise UserError(
            f"{repository} exists and is private, and push does not change that. Leave out "
            "--public, or make it public in its settings first."
        )
    if CARD not in held and (others := sorted(held - {".gitattributes", _README})):
        raise UserError(
            f"{repository} holds files that push did not write, such as {others[0]}, so nothing "
            "was uploaded. Choose another name."
        )
    return about.sha, held


def _has_edited_card(hub: HfApi, repository: str, commit: str | None) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = hub.hf_hub_download(repository, _README, revision=commit, cache_dir=folder)
        return not is_unedited(Path(path).read_bytes(), _COMMENT)


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """Turns the hub's errors into advice."""
    try:
        yield
    except JaxtrainError:
        raise
    except errors.OfflineModeIsEnabled as error:
        raise UserError("push needs the network, and HF_HUB_OFFLINE is set. Unset it.") from error
    except Exception as error:  # The client, its HTTP library and its uploader each have their own.
        status = getattr(getattr(error, "response", None), "status_code", None)
        said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        if status == 401:
            raise UserError(f"The hub does not accept your token. {_GET_A_TOKEN}") from error
        if status == 403:
            raise UserError(
                f"Your token may not write to {repository} ({said}). Check that the owner is you "
                f"or your organisation, and that the token is not read-only. {_GET_A_TOKEN}"
            ) from error
        raise JaxtrainError(
            f"Pushing to {repository} failed: {said.rstrip('.')}. Check the connection (on Kaggle, "
            "turn on Internet in the notebook's settings), and run it again."
        ) from error


# What may be published


def public_files(run: RunDir, folder: Path, repository: str) -> dict[str, Path | bytes]:
    """By name: each file of `model/` that jaxtrain wrote, and a model card."""
    for name in changed_files(folder):  # Settings may have been edited on purpose.
        if not (name.endswith((".json", ".jinja")) and (folder / name).is_file()) or name == SEAL:
            raise UserError(
                f"{folder / name} is missing or damaged, so nothing was uploaded. Run its "
                "training command again, which mends it."
            )
    card, record = ModelCard.read(folder), run.record() if run.has_record else None
    base = None
    if card.model.lora:
        adapter = Adapter(folder)
        base = (adapter.base_name, adapter.base_revision) if adapter.base_revision else None
    elif record and record.base and record.revision:
        base = record.base, record.revision
    if card.model.lora and not base:
        logger.warning(
            "This adapter's base was a folder, which is not uploaded. Say in the model card where "
            "others can get it."
        )

    model = _public_model(card.model.model_dump(mode="json"), base)
    data = card.data | {"images": None, "audio": None}
    changed = {CARD: card.model_dump(mode="json") | {"model": model, "data": data}}
    names = sealed_files(folder).keys() or {n for n in MODEL_FILES if (folder / n).is_file()}
    changed |= scored_files(folder) if card.lacks_scored_settings else {}
    for name in _SETTINGS & {*names, *changed}:
        changed[name] = _without_places(changed.get(name) or files.read_json(folder / name))
    if files.ADAPTER_CONFIG in changed:
        changed[files.ADAPTER_CONFIG]["base_model_name_or_path"] = model["pretrained"]

    found: dict[str, Path | bytes] = {name: folder / name for name in sorted(names)}
    for name, content in changed.items():
        found[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
    if record and (start := card.model.pretrained):  # It may be an adapter for the base.
        model = _public_model(model, (start, record.revision) if record.revision else None)
    config = _public_config(record, card, model)
    library = "timm" if timm.architecture(changed.get(files.CONFIG, {})) else "transformers"
    notes = list(differences(folder, as_adapter=bool(card.model.lora)))
    readme = _model_card(repository, card, base, config, run.summary(), library, notes)
    found[_README] = readme.encode()
    return found


def _check_for_secrets(found: dict[str, Path | bytes], secrets: Iterable[str]) -> None:
    """A final check of what cannot be removed because the model needs it, such as a label."""
    for name, file in found.items():
        if not name.endswith(".safetensors"):
            content = file.read_bytes() if isinstance(file, Path) else file
            is_vocabulary = name in files.VOCABULARIES
            if any(secret.encode() in content for secret in secrets) or (
                not is_vocabulary and _SECRET.search(content)
            ):
                raise UserError(
                    f"The model's {name} holds a token, a password or this run's own path, so "
                    "nothing was uploaded. Take it out of the data or the base, and train again."
                )


def _public_model(model: dict[str, Any], base: tuple[str, str] | None) -> dict[str, Any]:
    if model["pretrained"]:
        name, revision = base or (_LOCAL, None)
        return model | {"pretrained": name, "revision": revision}
    if model["factory"]:
        return model | {"factory": f"{_LOCAL}:{model['factory'].rpartition(':')[2]}"}
    return model


def _public_config(
    record: RunRecord | None, card: ModelCard, model: dict[str, Any]
) -> dict[str, Any]:
    """The settings that decide the result. The others name the user's folders and accounts."""
    tree: dict[str, Any] = {"task": card.task, "seed": card.seed, "model": model}
    if record:
        settings = settings_in_force(record.config, record.has_own_optimizer)
        tree |= {key: settings[key] for key in ("data", "optimizer", "training", "generation")}
        if record.has_own_optimizer:
            tree["optimizer"] = {"name": "(given in Python)"} | tree["optimizer"]
        data = record.config.data.model_dump(mode="json", exclude_defaults=True)
        for key in ("train", "validation", "test", "images", "audio"):
            if isinstance(data.get(key), str) and not _is_public_data(data[key]):
                data[key] = _LOCAL
        tree["data"] = data
    return _without_nones(tree | {"hardware": {"precision": card.precision}})


def _is_public_data(location: str) -> bool:
    name = location.partition(":")[2].partition("@")[0]
    return bool(_PUBLIC_DATA.fullmatch(location)) and not Path(name).exists()


def _without_nones(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nones(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None
    }


def _without_places(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_places(each) for each in value]
    if isinstance(value, dict):
        return {
            key: each if _MODELS_OWN_KEY.fullmatch(key) else _without_places(each)
            for key, each in value.items()
            if not (_PRIVATE_KEY.fullmatch(key) and isinstance(each, str))
        }
    return _LOCAL if isinstance(value, str) and _PLACE.match(value) else value


# The model card


def _model_card(
    repository: str,
    card: ModelCard,
    base: tuple[str, str] | None,
    config: Mapping[str, Any],
    summary: Mapping[str, Any],
    library: str,
    notes: list[str],
) -> str:
    """`base` is a hub name and its commit. All of this must already be fit to publish."""
    about: dict[str, Any] = {"tags": ["jaxtrain"]}
    origin = "A model trained from scratch"
    if card.model.pretrained:
        about["library_name"] = "peft" if card.model.lora else library
        origin = "A LoRA adapter for " if card.model.lora else "Fine-tuned from "
        if base:
            relation = "adapter" if card.model.lora else "finetune"
            about |= {"base_model": base[0], "base_model_relation": relation}
            origin += f"{_code(base[0])} (commit {_code(base[1])})"
        else:
            origin += "a model whose name on the hub, if it has one, is not known"
    sections = [
        f"---\n{_yaml(about)}---",
        f"# {_code(repository)}",
        f"{origin}. It was trained with jaxtrain for the task {_code(card.task)}, and these are "
        f"the weights of step {card.step:,}.",
        *_scores(summary, card.step),
        *["## In other tools", _fenced("\n".join(notes) + "\n", "text")] * bool(notes),
        "## Config",
        _fenced(_yaml(config)),
    ]
    return sign("\n\n".join(sections) + "\n\n", _COMMENT)


def _scores(summary: Mapping[str, Any], step: int) -> list[str]:
    has_ended = summary.get("status") in DONE
    # Train's are the means of the last steps, and would flatter earlier weights.
    splits = ["train"] * (has_ended and summary.get("steps") == step) + ["validation", "test"]
    scores = {
        split: {name: value for name, value in found.items() if isinstance(value, int | float)}
        for split in splits
        if isinstance(found := summary.get(split), dict)
    }
    rows = [
        f"| {split} | {_code(name)} | {value if isinstance(value, int) else f'{value:.4g}'} |"
        for split, found in scores.items()
        for name, value in found.items()
    ]
    if not rows:
        return []
    return [
        "## Scores",
        *["Training had not ended, so these may be of another step."] * (not has_ended),
        "\n".join(["| Split | Metric | Value |", "|---|---|---|", *rows]),
    ]


def _yaml(content: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(content), sort_keys=False, allow_unicode=True)


def _code(text: str) -> str:
    """Inline code on one line, which nothing in `text` can end, even in a table."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _fenced(text: str, language: str = "yaml") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
