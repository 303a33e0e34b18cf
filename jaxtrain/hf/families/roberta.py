"""RoBERTa and XLM-RoBERTa: BERT with other heads, and positions that start after the pad id."""

from dataclasses import replace

from jaxtrain.hf.families import bert
from jaxtrain.hf.family import Head, Settings, classifier, first_set, masked_lm


def first_position(s: Settings) -> int:
    return s["pad_token_id"] + 1


def heads(s: Settings) -> dict[str, Head]:
    rate = first_set(s, "classifier_dropout", "hidden_dropout_prob")
    return {
        "classification": classifier(
            "ForSequenceClassification",
            s["hidden_size"],
            "classifier.out_proj",
            dense="classifier.dense",
            activation="tanh",
            input_dropout=rate,
            dropout=rate,
        ),
        "token_classification": bert.heads(s)["token_classification"],
        "masked_lm": masked_lm(
            s,
            "gelu",
            dense="lm_head.dense",
            norm="lm_head.layer_norm",
            output="lm_head.decoder",
            bias="lm_head.bias",
        ),
    }


XLM_ROBERTA = replace(
    bert.BERT,
    name="XLMRoberta",
    prefix="roberta",
    preprocessor="XLMRobertaTokenizer",
    defaults={**bert.BERT.defaults, "pad_token_id": 1},
    backbone=lambda s, rngs: bert.backbone(s, rngs, first_position(s)),
    heads=heads,
    max_positions=lambda s: s["max_position_embeddings"] - first_position(s),
)
ROBERTA = replace(
    XLM_ROBERTA,
    name="Roberta",
    preprocessor="RobertaTokenizer",
    defaults={**XLM_ROBERTA.defaults, "vocab_size": 50265},
)
