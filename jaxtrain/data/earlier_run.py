"""What a run takes over from the one in `model.pretrained`, and what it is told has changed."""

from collections.abc import Iterator

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.base import InputEncoder
from jaxtrain.data.encoders.columns import as_names, named_text, of_kind
from jaxtrain.data.encoders.conversation import ConversationInput
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.features import FeatureInput
from jaxtrain.data.encoders.fit import max_length
from jaxtrain.data.encoders.format_1 import TableInput
from jaxtrain.data.encoders.language import LanguageInput, LanguageModelInput
from jaxtrain.data.encoders.named import NamedInputs
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.encoders.turns import find_form, judged_columns
from jaxtrain.data.sources.base import Source, column_key
from jaxtrain.errors import UserError, listing


def keeps_inputs(
    config: Config, needs: ModelNeeds, train: Source, named: list[str], targets: list[str]
) -> bool:
    """Otherwise they are fitted anew. A `gpt` then keeps just its tokenizer and its positions."""
    if (earlier := needs.earlier) is None:
        return False
    if needs.reads != "subwords" or needs.format_version == 1 or (earlier.target and targets):
        return True
    columns = [*map(train.find, earlier.input_names)]
    if needs.earlier_task != config.task or train.layout != "table" or not all(columns):
        return False
    answer = [*map(train.find, as_names(config.data.target))] or [*train.targets]
    is_usual = find_form(train, *answer[:1]) or judged_columns(train)
    if is_usual and earlier.format_version > 1 and earlier.input_names == ["text"]:
        return False  # That is also what a plain text's one column is called.
    if isinstance(earlier.inputs, ConversationInput):
        # Unusual names need not be given again. A usual form may have gained a column.
        is_same = answer in ([], [train.find(earlier.inputs.form.answer)])
        return is_same and not (named or is_usual)
    return [*named, *answer] == columns if named else answer in ([], columns[1:])


def earlier_text(needs: ModelNeeds, train: Source, candidates: list[str]) -> list[str]:
    """The candidate that a `gpt` read as running text, unless the table has a usual pair."""
    if not (needs.earlier and isinstance(needs.earlier.inputs, LanguageInput)):
        return []
    if len(named_text(train, candidates)) > 1:
        return []
    column = train.find(needs.earlier.input_names[0])
    return [name for name in of_kind(train, candidates, "text") if name == column]


def earlier_inputs(
    config: Config, needs: ModelNeeds, train: Source, named: list[str]
) -> InputEncoder:
    """Those of the run whose weights the model starts from."""
    assert needs.earlier
    inputs = needs.earlier.attach(needs.tokenizer).inputs.model_copy()
    if named and train.layout == "table" and not isinstance(inputs, LanguageModelInput):
        inputs.columns = _in_place_of(inputs, named, train)
    if inputs.input_kind == "tokens" and config.data.max_length:
        inputs.shape = (max_length(config, needs),)
    return inputs


def _in_place_of(earlier: InputEncoder, named: list[str], train: Source) -> list[str]:
    """Other columns may feed an earlier run's model, unless it learned each one's meaning."""
    if {train.find(name) for name in earlier.columns} == set(named):
        return earlier.columns
    has_learned = isinstance(earlier, TableInput | FeatureInput | NamedInputs)
    if has_learned or len(named) != len(earlier.columns):
        raise UserError(
            f"data.inputs: the run in model.pretrained reads {', '.join(earlier.columns[:12])}. "
            "Name the same columns, or train a new model."
        )
    return named


def earlier_run_warnings(
    config: Config, needs: ModelNeeds, encoder: Encoder, train: Source
) -> Iterator[str]:
    if needs.earlier:
        yield from _overruled_settings(config, encoder, train)
    if needs.started_from and needs.earlier_task == config.task:
        yield from _forgotten_settings(config, needs.started_from, encoder)
        yield from _changed_target(needs.started_from, encoder, is_rescaled=bool(needs.earlier))


def _overruled_settings(config: Config, encoder: Encoder, train: Source) -> Iterator[str]:
    is_running_text = isinstance(encoder.inputs, LanguageInput) and not config.data.inputs
    if is_running_text and (form := find_form(train)):
        yield (
            f"The run in model.pretrained read {encoder.input_names[0]!r} as running text, and so "
            f"does this one. To learn the answers instead, set data.target: {form.answer}."
        )
    wanted, is_kept = config.data.shape, encoder.input_kind in ("array", "image")
    if wanted and is_kept and (kept := list(encoder.input_shape))[: len(wanted)] != wanted:
        yield (
            f"data.shape has no effect: the run in model.pretrained reads {kept}, and so does "
            "this one. Remove it, or train a new model."
        )
    types = {column_key(name): kind for name, kind in encoder.inputs.column_types().items()}
    for name in config.data.categorical or ():
        if not (kind := types.get(column_key(name), "category")).startswith("category"):
            yield (
                f"data.categorical has no effect on {name!r}: the run in model.pretrained reads it "
                f"as {kind}, and so does this one. Remove it, or train a new model."
            )


def _forgotten_settings(config: Config, earlier: Encoder, encoder: Encoder) -> Iterator[str]:
    """Inputs that are fitted anew follow this config, however the last run read them."""
    old, new = ([*map(column_key, each.input_names)] for each in (earlier, encoder))
    is_chosen = config.data.inputs or (config.data.target and not encoder.target)
    is_rearranged = old != new and {*old} <= {*new}
    if not is_chosen and (is_rearranged or {*old} & {*map(column_key, encoder.left_out)}):
        yield (
            f"The run in model.pretrained read {listing(earlier.input_names)}, and this one reads "
            f"{listing(encoder.input_names)}. Say which you want in data.inputs."
        )
    is_unset = encoder.input_kind == "tokens" and not config.data.max_length
    if is_unset and earlier.input_shape != encoder.input_shape:
        yield (
            f"The run in model.pretrained kept {earlier.input_shape[0]} tokens, and this one keeps "
            f"{encoder.input_shape[0]}. Say which you want in data.max_length."
        )


def _changed_target(earlier: Encoder, encoder: Encoder, is_rescaled: bool) -> Iterator[str]:
    target, old = encoder.target, earlier.target
    names, old_names = encoder.target_names, earlier.target_names
    if names != old_names and sorted(names) == sorted(old_names):
        yield (
            "data.target has the columns of the run in model.pretrained in another order, so the "
            f"head starts afresh. To keep it, list them as it did: {listing(old_names)}."
        )
    if not (isinstance(target, ScaledTarget) and isinstance(old, ScaledTarget)):
        return
    if names == old_names and target.kind != old.kind:
        yield (
            "data.target_transform differs from that of the run in model.pretrained, so the head "
            "starts afresh. To keep it, set the same."
        )
    outcome = (
        "Its predictions are rescaled to match. If the quantity is the same, check the units."
        if is_rescaled
        else "Its head still predicts those. For other units, rename the column, to get a new head."
    )
    for n in target.far_from(old)[:1] if target.keeps_head_of(old) else ():
        yield (
            f"{target.output_names[n]!r} has the mean {target.mean[n]:.3g} and the deviation "
            f"{target.std[n]:.3g}, where the run in model.pretrained had {old.mean[n]:.3g} and "
            f"{old.std[n]:.3g}. {outcome}"
        )
