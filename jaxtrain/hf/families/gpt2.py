"""GPT-2: causal pre-norm blocks and learned positions."""

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, causal_lm, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation, first_set
from jaxtrain.hf.weight_map import SAME, Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer


class GPT2(Family):
    name = "GPT2"
    prefix = "transformer"
    processor = "GPT2Tokenizer"
    causal = True
    defaults = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "classifier_dropout": None,
        "hidden_dropout": 0.1,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    fixed = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "is_causal": True,
    }
    dropouts = ["embd_pdrop", "resid_pdrop", "classifier_dropout", "hidden_dropout"]
    attention_dropouts = ["attn_pdrop"]
    ignored = ["*.attn.bias", "*.attn.masked_bias", "multiple_choice_head.*", "qa_outputs.*"]

    def spec(self, s: Settings) -> TransformerSpec:
        return TransformerSpec(
            width=s["n_embd"],
            layers=s["n_layer"],
            heads=s["n_head"],
            key_heads=s["n_head"],
            head_width=s["n_embd"] // s["n_head"],
            mlp_width=s["n_inner"] or 4 * s["n_embd"],
            activation=activation(s, "activation_function"),
            epsilon=s["layer_norm_epsilon"],
            causal=True,
            stem_dropout=s["embd_pdrop"],
            attention_dropout=s["attn_pdrop"],
            attention_output_dropout=s["resid_pdrop"],
            mlp_dropout=s["resid_pdrop"],
        )

    def max_positions(self, s: Settings) -> int:
        return s["n_positions"]

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        stem = TextStem(self.spec(s), rngs, vocabulary=s["vocab_size"], positions=s["n_positions"])
        return TextTransformer(self.spec(s), stem, rngs)

    def backbone_rows(self, s: Settings) -> list[Row]:
        # GPT-2 stores its matrices inputs first, as Flax does, and three of them as one.
        fused = ["attention/query", "attention/key", "attention/value"]
        block = [
            *layer_norm("attention_norm", "ln_1"),
            *linear(fused, "attn.c_attn", codec=SAME),
            *linear("attention/output", "attn.c_proj", codec=SAME),
            *layer_norm("mlp_norm", "ln_2"),
            *linear("mlp/up", "mlp.c_fc", codec=SAME),
            *linear("mlp/down", "mlp.c_proj", codec=SAME),
        ]
        return [
            *embedding("stem/tokens", "wte"),
            *embedding("stem/positions", "wpe"),
            *each_block(s["n_layer"], "h", block),
            *layer_norm("norm", "ln_f"),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        rate = first_set(s, "classifier_dropout", "hidden_dropout")
        return {
            "classification": text_classifier(s["n_embd"], "score", bias=False),
            "token_classification": token_classifier(s["n_embd"], "classifier", dropout=rate),
            "causal_lm": causal_lm("LMHeadModel", s),
        }
