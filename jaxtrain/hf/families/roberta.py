"""RoBERTa and XLM-RoBERTa: BERT with other heads, and positions that start after the pad id."""

from dataclasses import replace

from jaxtrain.hf.families import bert
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier
from jaxtrain.hf.settings import Settings, first_set


def first_position(s: Settings) -> int:
    return s["pad_token_id"] + 1


def heads(s: Settings) -> dict[str, Head]:
    rate = first_set(s, "classifier_dropout", "hidden_dropout_prob")
    return {
        "classification": text_classifier(
            s["hidden_size"],
            "classifier.out_proj",
            dense="classifier.dense",
            activation="tanh",
            input_dropout=rate,
            dropout=rate,
        ),
        "token_classification": bert.heads(s)["token_classification"],
        "question_answering": question_answering(s["hidden_size"]),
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
    processor="XLMRobertaTokenizer",
    overrides_tokenizer=True,
    defaults={**bert.BERT.defaults, "pad_token_id": 1},
    backbone=lambda s, rngs: bert.backbone(s, rngs, first_position(s)),
    heads=heads,
    max_positions=lambda s: s["max_position_embeddings"] - first_position(s),
)
ROBERTA = replace(
    XLM_ROBERTA,
    name="Roberta",
    processor="RobertaTokenizer",
    defaults={**XLM_ROBERTA.defaults, "vocab_size": 50265},
)
