"""BERT and its close relatives: post-norm blocks, learned positions and token types."""

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation, first_set
from jaxtrain.hf.weight_map import Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.blocks import PostNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.positions import RelativeBias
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
STEM_ROWS = [
    *embedding("stem/tokens", "embeddings.word_embeddings"),
    *embedding("stem/positions", "embeddings.position_embeddings"),
    *layer_norm("stem/norm", "embeddings.LayerNorm"),
]


class Bert(Family):
    name = "Bert"
    prefix = "bert"
    processor = "BertTokenizer"
    defaults = BLOCK_DEFAULTS | {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "classifier_dropout": None,
        "tie_word_embeddings": True,
    }
    fixed = {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
    dropouts = ["hidden_dropout_prob", "classifier_dropout"]
    attention_dropouts = ["attention_probs_dropout_prob"]
    ignored = [
        "*embeddings.position_ids",
        "*embeddings.token_type_ids",
        "*pooler.dense.*",
        "cls.seq_relationship.*",
    ]
    block_names = {
        "attention/query": "attention.self.query",
        "attention/key": "attention.self.key",
        "attention/value": "attention.self.value",
        "attention/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }

    def spec(self, s: Settings) -> TransformerSpec:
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

    def first_position(self, s: Settings) -> int:
        return 0

    def max_positions(self, s: Settings) -> int | None:
        return s["max_position_embeddings"] - self.first_position(s)

    def token_types(self, s: Settings) -> int:
        return s["type_vocab_size"]

    def stem(self, s: Settings, rngs: nnx.Rngs) -> TextStem:
        return TextStem(
            self.spec(s),
            rngs,
            vocabulary=s["vocab_size"],
            positions=s["max_position_embeddings"],
            first_position=self.first_position(s),
            types=self.token_types(s),
            normalised=True,
        )

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        return TextTransformer(self.spec(s), self.stem(s, rngs), rngs, PostNormBlock)

    def block_rows(self) -> list[Row]:
        rows = []
        for ours, theirs in self.block_names.items():
            rows += layer_norm(ours, theirs) if ours.endswith("_norm") else linear(ours, theirs)
        return rows

    def backbone_rows(self, s: Settings) -> list[Row]:
        return [
            *STEM_ROWS,
            *embedding("stem/types", "embeddings.token_type_embeddings"),
            *each_block(s["num_hidden_layers"], "encoder.layer", self.block_rows()),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        width, rate = s["hidden_size"], first_set(s, "classifier_dropout", "hidden_dropout_prob")
        return {
            "classification": text_classifier(
                width, "classifier", dense="bert.pooler.dense", activation="tanh", dropout=rate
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


class DistilBert(Bert):
    """Without token types, and with no dropout after attention."""

    name = "DistilBert"
    prefix = "distilbert"
    processor = "DistilBertTokenizer"
    defaults = {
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
    }
    aliases = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    fixed = {"is_causal": False}
    dropouts = ["dropout", "seq_classif_dropout", "qa_dropout"]
    attention_dropouts = ["attention_dropout"]
    ignored = ["*embeddings.position_ids"]
    block_names = {
        "attention/query": "attention.q_lin",
        "attention/key": "attention.k_lin",
        "attention/value": "attention.v_lin",
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/up": "ffn.lin1",
        "mlp/down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }

    def spec(self, s: Settings) -> TransformerSpec:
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

    def token_types(self, s: Settings) -> int:
        return 0

    def backbone_rows(self, s: Settings) -> list[Row]:
        return STEM_ROWS + each_block(s["n_layers"], "transformer.layer", self.block_rows())

    def heads(self, s: Settings) -> dict[str, Head]:
        width, rate = s["dim"], s["seq_classif_dropout"]
        return {
            "classification": text_classifier(
                width, "classifier", dense="pre_classifier", activation="relu", dropout=rate
            ),
            "token_classification": token_classifier(width, "classifier", dropout=s["dropout"]),
            "question_answering": question_answering(width, dropout=s["qa_dropout"]),
            "masked_lm": masked_lm(
                s,
                activation(s, "activation"),
                dense="vocab_transform",
                norm="vocab_layer_norm",
                output="vocab_projector",
                bias="vocab_projector.bias",
            ),
        }


class Roberta(Bert):
    """With other heads, and positions that start after the pad id."""

    name = "Roberta"
    prefix = "roberta"
    processor = "RobertaTokenizer"
    overrides_tokenizer = True
    defaults = Bert.defaults | {"pad_token_id": 1, "vocab_size": 50265}

    def first_position(self, s: Settings) -> int:
        return s["pad_token_id"] + 1

    def heads(self, s: Settings) -> dict[str, Head]:
        rate = first_set(s, "classifier_dropout", "hidden_dropout_prob")
        return super().heads(s) | {
            "classification": text_classifier(
                s["hidden_size"],
                "classifier.out_proj",
                dense="classifier.dense",
                activation="tanh",
                input_dropout=rate,
                dropout=rate,
            ),
            "masked_lm": masked_lm(
                s,
                "gelu",
                dense="lm_head.dense",
                norm="lm_head.layer_norm",
                output="lm_head.decoder",
                bias="lm_head.bias",
            ),
        }


class XLMRoberta(Roberta):
    name = "XLMRoberta"
    processor = "XLMRobertaTokenizer"
    defaults = Roberta.defaults | {"vocab_size": 30522}


class MPNet(Roberta):
    """Without token types. Its layers share a learned bias by distance."""

    name = "MPNet"
    prefix = "mpnet"
    processor = "MPNetTokenizer"
    overrides_tokenizer = False
    defaults = BLOCK_DEFAULTS | {
        "vocab_size": 30527,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    }
    buckets, max_distance = 32, 128  # transformers uses these, whatever the config says.
    fixed = {"relative_attention_num_buckets": buckets, "is_decoder": False, "is_causal": False}
    dropouts = ["hidden_dropout_prob"]
    block_names = Roberta.block_names | {
        "attention/query": "attention.attn.q",
        "attention/key": "attention.attn.k",
        "attention/value": "attention.attn.v",
        "attention/output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def first_position(self, s: Settings) -> int:
        return 2  # Whatever the pad id is, as in transformers.

    def token_types(self, s: Settings) -> int:
        return 0

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        spec, stem = self.spec(s), self.stem(s, rngs)
        bias = RelativeBias(spec.heads, self.buckets, self.max_distance, causal=False, rngs=rngs)
        return TextTransformer(spec, stem, rngs, PostNormBlock, position_bias=bias)

    def backbone_rows(self, s: Settings) -> list[Row]:
        blocks = each_block(s["num_hidden_layers"], "encoder.layer", self.block_rows())
        return STEM_ROWS + embedding("position_bias", "encoder.relative_attention_bias") + blocks

    def heads(self, s: Settings) -> dict[str, Head]:
        return super().heads({**s, "classifier_dropout": None})
