"""MPNet: RoBERTa without token types, whose layers share a learned bias by distance."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families import bert, roberta
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.blocks import PostNormBlock
from jaxtrain.models.relative_bias import RelativeBias
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

# transformers uses these, whatever the config says.
FIRST_POSITION, BUCKETS, MAX_DISTANCE = 2, 32, 128


def backbone(s: Settings, rngs: nnx.Rngs) -> TextTransformer:
    spec = bert.spec(s)
    stem = TextStem(
        spec,
        rngs,
        vocabulary=s["vocab_size"],
        positions=s["max_position_embeddings"],
        first_position=FIRST_POSITION,
        normalised=True,
    )
    bias = RelativeBias(spec.heads, BUCKETS, MAX_DISTANCE, causal=False, rngs=rngs)
    return TextTransformer(spec, stem, rngs, PostNormBlock, position_bias=bias)


def rows(s: Settings) -> list[Row]:
    block = [
        *linear("attention/query", "attention.attn.q"),
        *linear("attention/key", "attention.attn.k"),
        *linear("attention/value", "attention.attn.v"),
        *linear("attention/output", "attention.attn.o"),
        *layer_norm("attention_norm", "attention.LayerNorm"),
        *linear("mlp/up", "intermediate.dense"),
        *linear("mlp/down", "output.dense"),
        *layer_norm("mlp_norm", "output.LayerNorm"),
    ]
    return [
        *embedding("stem/tokens", "embeddings.word_embeddings"),
        *embedding("stem/positions", "embeddings.position_embeddings"),
        *layer_norm("stem/norm", "embeddings.LayerNorm"),
        *embedding("position_bias", "encoder.relative_attention_bias"),
        *each_block(s["num_hidden_layers"], "encoder.layer", block),
    ]


MPNET = replace(
    bert.BERT,
    name="MPNet",
    prefix="mpnet",
    processor="MPNetTokenizer",
    defaults={
        **bert.BLOCK_DEFAULTS,
        "vocab_size": 30527,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    },
    fixed={"relative_attention_num_buckets": BUCKETS, "is_decoder": False, "is_causal": False},
    dropouts=("hidden_dropout_prob",),
    backbone=backbone,
    backbone_rows=rows,
    heads=lambda s: roberta.heads({**s, "classifier_dropout": None}),
    max_positions=lambda s: s["max_position_embeddings"] - FIRST_POSITION,
    token_types=lambda s: 0,
)
