"""DistilBERT: BERT without token types, and with no dropout after attention."""

from jaxtrain.hf.families.bert import STEM_ROWS, Bert
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation
from jaxtrain.hf.weight_map import Row, each_block
from jaxtrain.models.layers import TransformerSpec


class DistilBert(Bert):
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
