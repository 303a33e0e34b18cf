"""DistilBERT: BERT without token types, and with no dropout after attention."""

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation
from jaxtrain.hf.weight_map import Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.blocks import PostNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer


def spec(s: Settings) -> TransformerSpec:
    return TransformerSpec(
        width=s["dim"],
        layers=s["n_layers"],
        heads=s["n_heads"],
        key_heads=s["n_heads"],
        head_width=s["dim"] // s["n_heads"],
        mlp_width=s["hidden_dim"],
        activation=activation(s, "activation"),
        epsilon=1e-12,
        stem_dropout=s["dropout"],
        attention_dropout=s["attention_dropout"],
        mlp_dropout=s["dropout"],
    )


def backbone(s: Settings, rngs: nnx.Rngs) -> TextTransformer:
    vocabulary, positions = s["vocab_size"], s["max_position_embeddings"]
    stem = TextStem(spec(s), rngs, vocabulary=vocabulary, positions=positions, normalised=True)
    return TextTransformer(spec(s), stem, rngs, PostNormBlock)


def rows(s: Settings) -> list[Row]:
    block = [
        *linear("attention/query", "attention.q_lin"),
        *linear("attention/key", "attention.k_lin"),
        *linear("attention/value", "attention.v_lin"),
        *linear("attention/output", "attention.out_lin"),
        *layer_norm("attention_norm", "sa_layer_norm"),
        *linear("mlp/up", "ffn.lin1"),
        *linear("mlp/down", "ffn.lin2"),
        *layer_norm("mlp_norm", "output_layer_norm"),
    ]
    return [
        *embedding("stem/tokens", "embeddings.word_embeddings"),
        *embedding("stem/positions", "embeddings.position_embeddings"),
        *layer_norm("stem/norm", "embeddings.LayerNorm"),
        *each_block(s["n_layers"], "transformer.layer", block),
    ]


def heads(s: Settings) -> dict[str, Head]:
    return {
        "classification": text_classifier(
            s["dim"],
            "classifier",
            dense="pre_classifier",
            activation="relu",
            dropout=s["seq_classif_dropout"],
        ),
        "token_classification": token_classifier(s["dim"], "classifier", dropout=s["dropout"]),
        "question_answering": question_answering(s["dim"], s["qa_dropout"]),
        "masked_lm": masked_lm(
            s,
            activation(s, "activation"),
            dense="vocab_transform",
            norm="vocab_layer_norm",
            output="vocab_projector",
            bias="vocab_projector.bias",
        ),
    }


DISTILBERT = Family(
    name="DistilBert",
    prefix="distilbert",
    modality="text",
    processor="DistilBertTokenizer",
    attends=True,
    causal=False,
    defaults={
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "dim": 768,
        "n_layers": 6,
        "n_heads": 12,
        "hidden_dim": 3072,
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
        "qa_dropout": 0.1,
        "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    fixed={"is_causal": False},
    dropouts=("dropout", "seq_classif_dropout", "qa_dropout"),
    attention_dropouts=("attention_dropout",),
    check=spec,
    backbone=backbone,
    backbone_rows=rows,
    heads=heads,
    max_positions=lambda s: s["max_position_embeddings"],
    ignored=("*embeddings.position_ids",),
)
