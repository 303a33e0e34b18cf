"""DeBERTa-v2, whose `model_type` v3 shares: BERT with disentangled attention."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families import bert
from jaxtrain.hf.heads import Head, masked_lm, text_classifier
from jaxtrain.hf.settings import Settings, activation, first_set, not_implemented
from jaxtrain.hf.weight_map import (
    TRANSPOSED,
    Row,
    each_block,
    embedding,
    layer_norm,
    linear,
    tensor,
    within,
)
from jaxtrain.models.disentangled import DisentangledSpec, DisentangledTransformer
from jaxtrain.models.stems import TextStem


def _listed(value: str | list[str] | None) -> list[str]:
    return [x.strip() for x in value.lower().split("|")] if isinstance(value, str) else value or []


def layers(s: Settings) -> list[DisentangledSpec]:
    """Only the first may have a convolution, as it does in v2."""
    if s.get("embedding_size") not in (None, s["hidden_size"]):
        raise not_implemented("embedding_size", s["embedding_size"], "that of hidden_size")
    if (taps := max(s["conv_kernel_size"], 0)) and taps % 2 == 0:
        raise not_implemented("conv_kernel_size", taps, "odd sizes")
    plain, relative, buckets = bert.spec(s), s["relative_attention"], s["position_buckets"]
    head_width = s.get("attention_head_size") or plain.head_width
    terms = {"c2p", "p2c"} & set(_listed(s["pos_att_type"]))
    reach = max(s["max_relative_positions"], 0) or s["max_position_embeddings"]
    spec = DisentangledSpec(
        **vars(
            replace(
                plain,
                head_width=head_width,
                rotary=None if s["position_biased_input"] else (),
                score_scale=(head_width * (1 + len(terms))) ** -0.5,
            )
        ),
        span=(buckets if buckets > 0 else reach) if relative else 0,
        max_distance=reach if buckets > 0 else None,
        distance_norm="layer_norm" in _listed(s["norm_rel_ebd"]),
        distance_dropout=s["hidden_dropout_prob"],
        distance_keys=relative and "c2p" in terms,
        distance_queries=relative and "p2c" in terms,
        shared_projections=s["share_att_key"],
    )
    first = replace(spec, taps=taps, convolution_activation=activation(s, "conv_act"))
    return [first if taps else spec] + [spec] * (spec.layers - 1)


def backbone(s: Settings, rngs: nnx.Rngs) -> DisentangledTransformer:
    stem = TextStem(
        layers(s)[0],
        rngs,
        vocabulary=s["vocab_size"],
        positions=s["max_position_embeddings"],
        types=s["type_vocab_size"],
        normalised=True,
    )
    return DisentangledTransformer(layers(s), stem, rngs)


def rows(s: Settings) -> list[Row]:
    spec = layers(s)[0]
    block = [
        *linear("attention/query", "attention.self.query_proj"),
        *linear("attention/key", "attention.self.key_proj"),
        *linear("attention/value", "attention.self.value_proj"),
        *linear("attention/output", "attention.output.dense"),
        *layer_norm("attention_norm", "attention.output.LayerNorm"),
        *linear("mlp/up", "intermediate.dense"),
        *linear("mlp/down", "output.dense"),
        *layer_norm("mlp_norm", "output.LayerNorm"),
    ]
    if spec.distance_keys and not spec.shared_projections:
        block += linear("attention/distance_key", "attention.self.pos_key_proj")
    if spec.distance_queries and not spec.shared_projections:
        block += linear("attention/distance_query", "attention.self.pos_query_proj")
    found = [
        *embedding("stem/tokens", "embeddings.word_embeddings"),
        *layer_norm("stem/norm", "embeddings.LayerNorm"),
        *each_block(spec.layers, "encoder.layer", block),
    ]
    if s["position_biased_input"]:
        found += embedding("stem/positions", "embeddings.position_embeddings")
    if s["type_vocab_size"]:
        found += embedding("stem/types", "embeddings.token_type_embeddings")
    if spec.span:
        found += embedding("distances", "encoder.rel_embeddings")
    if spec.distance_norm:
        found += layer_norm("distance_norm", "encoder.LayerNorm")
    if spec.taps:
        convolution = [
            *tensor("convolution/filters", "conv.weight", TRANSPOSED),
            *tensor("convolution/bias", "conv.bias"),
            *layer_norm("convolution_norm", "LayerNorm"),
        ]
        found += within("blocks/layers/0", "encoder.conv", convolution)
    return found


def heads(s: Settings) -> dict[str, Head]:
    found = bert.heads({**s, "classifier_dropout": None})
    found["classification"] = text_classifier(
        s["hidden_size"],
        "classifier",
        dense="pooler.dense",
        activation=activation(s, "pooler_hidden_act"),
        input_dropout=s["pooler_dropout"],
        dropout=first_set(s, "cls_dropout", "hidden_dropout_prob"),
    )
    if not s["legacy"]:
        found["masked_lm"] = masked_lm(
            s,
            activation(s, "hidden_act"),
            dense="lm_predictions.lm_head.dense",
            norm="lm_predictions.lm_head.LayerNorm",
            output=None,
            bias="lm_predictions.lm_head.bias",
        )
    return found


DEBERTA_V2 = replace(
    bert.BERT,
    name="DebertaV2",
    prefix="deberta",
    processor="DebertaV2Tokenizer",
    defaults={
        **bert.BLOCK_DEFAULTS,
        "vocab_size": 128100,
        "max_position_embeddings": 512,
        "type_vocab_size": 0,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "layer_norm_eps": 1e-7,
        "position_biased_input": True,
        "relative_attention": False,
        "max_relative_positions": -1,
        "position_buckets": -1,
        "pos_att_type": None,
        "share_att_key": False,
        "norm_rel_ebd": "none",
        "conv_kernel_size": 0,
        "conv_act": "tanh",
        "pooler_hidden_act": "gelu",
        "pooler_dropout": 0.0,
        "cls_dropout": None,
        "legacy": True,
        "tie_word_embeddings": True,
    },
    fixed={"conv_groups": 1},
    dropouts=("hidden_dropout_prob", "pooler_dropout", "cls_dropout"),
    check=layers,
    backbone=backbone,
    backbone_rows=rows,
    heads=heads,
    max_positions=lambda s: s["max_position_embeddings"] if s["position_biased_input"] else None,
    ignored=(  # What pretraining left in the published files.
        "*embeddings.position_ids",
        "*embeddings.position_embeddings.*",
        "*embeddings.word_embeddings._weight",
        "lm_predictions.*",
        "mask_predictions.*",
        "cls.predictions.*",
    ),
)
