"""BERT: post-norm blocks, learned positions and token types."""

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation, first_set
from jaxtrain.hf.weight_map import Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.blocks import PostNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

BLOCK_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}


def spec(s: Settings) -> TransformerSpec:
    return TransformerSpec(
        width=s["hidden_size"],
        layers=s["num_hidden_layers"],
        heads=s["num_attention_heads"],
        key_heads=s["num_attention_heads"],
        head_width=s["hidden_size"] // s["num_attention_heads"],
        mlp_width=s["intermediate_size"],
        activation=activation(s, "hidden_act"),
        epsilon=s["layer_norm_eps"],
        stem_dropout=s["hidden_dropout_prob"],
        attention_dropout=s["attention_probs_dropout_prob"],
        attention_output_dropout=s["hidden_dropout_prob"],
        mlp_dropout=s["hidden_dropout_prob"],
    )


def backbone(s: Settings, rngs: nnx.Rngs, first_position: int = 0) -> TextTransformer:
    stem = TextStem(
        spec(s),
        rngs,
        vocabulary=s["vocab_size"],
        positions=s["max_position_embeddings"],
        first_position=first_position,
        types=s["type_vocab_size"],
        normalised=True,
    )
    return TextTransformer(spec(s), stem, rngs, PostNormBlock)


def rows(s: Settings) -> list[Row]:
    block = [
        *linear("attention/query", "attention.self.query"),
        *linear("attention/key", "attention.self.key"),
        *linear("attention/value", "attention.self.value"),
        *linear("attention/output", "attention.output.dense"),
        *layer_norm("attention_norm", "attention.output.LayerNorm"),
        *linear("mlp/up", "intermediate.dense"),
        *linear("mlp/down", "output.dense"),
        *layer_norm("mlp_norm", "output.LayerNorm"),
    ]
    return [
        *embedding("stem/tokens", "embeddings.word_embeddings"),
        *embedding("stem/positions", "embeddings.position_embeddings"),
        *embedding("stem/types", "embeddings.token_type_embeddings"),
        *layer_norm("stem/norm", "embeddings.LayerNorm"),
        *each_block(s["num_hidden_layers"], "encoder.layer", block),
    ]


def heads(s: Settings) -> dict[str, Head]:
    width, rate = s["hidden_size"], first_set(s, "classifier_dropout", "hidden_dropout_prob")
    return {
        "classification": text_classifier(
            width,
            "classifier",
            dense="bert.pooler.dense",
            activation="tanh",
            dropout=rate,
        ),
        "token_classification": token_classifier(width, "classifier", dropout=rate),
        "question_answering": question_answering(width),
        "masked_lm": masked_lm(
            s,
            activation(s, "hidden_act"),
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            output="cls.predictions.decoder",
            bias="cls.predictions.bias",
        ),
    }


BERT = Family(
    name="Bert",
    prefix="bert",
    modality="text",
    processor="BertTokenizer",
    attends=True,
    causal=False,
    defaults={
        **BLOCK_DEFAULTS,
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "classifier_dropout": None,
        "tie_word_embeddings": True,
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
    dropouts=("hidden_dropout_prob", "classifier_dropout"),
    attention_dropouts=("attention_probs_dropout_prob",),
    check=spec,
    backbone=backbone,
    backbone_rows=rows,
    heads=heads,
    max_positions=lambda s: s["max_position_embeddings"],
    token_types=lambda s: s["type_vocab_size"],
    ignored=(
        "*embeddings.position_ids",
        "*embeddings.token_type_ids",
        "*pooler.dense.*",
        "cls.seq_relationship.*",
    ),
)
