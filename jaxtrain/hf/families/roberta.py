"""RoBERTa and XLM-RoBERTa: BERT with other heads, and positions that start after the pad id."""

from jaxtrain.hf.families.bert import Bert
from jaxtrain.hf.heads import Head, masked_lm, text_classifier
from jaxtrain.hf.settings import Settings, first_set


class Roberta(Bert):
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
