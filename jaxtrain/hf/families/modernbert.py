"""ModernBERT: pre-norm blocks with a gated MLP and rotary positions, most of them with a window."""

from dataclasses import replace
from typing import Any

from flax import nnx

from jaxtrain.hf import rotary
from jaxtrain.hf.families.llama import FULL, SLIDING, with_windows
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, masked_lm, question_answering, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation, first_set, not_implemented
from jaxtrain.hf.weight_map import Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.blocks import GatedFeedForward, PreNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

POOLINGS = {"first": {"classifier_pooling": "cls"}, "mean": {"classifier_pooling": "mean"}}


class ModernBert(Family):
    name = "ModernBert"
    prefix = "model"
    processor = "PreTrainedTokenizerFast"
    overrides_tokenizer = True
    defaults = {
        "vocab_size": 50368,
        "max_position_embeddings": 8192,
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "intermediate_size": 1152,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False),
        "decoder_bias": True,
        "embedding_dropout": 0.0,
        "attention_dropout": 0.0,
        "probability_dropout": None,  # Ours, since the rate above is also that of its output.
        "mlp_dropout": 0.0,
        "classifier_dropout": 0.0,
        "tie_word_embeddings": True,
    }
    fixed = {"is_causal": False}
    dropouts = ["embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"]
    attention_dropouts = ["probability_dropout"]

    def spec(self, s: Settings, kind: str = FULL) -> TransformerSpec:
        """Each kind of layer has its own rotary frequencies."""
        by_kind = s.get("rope_parameters") or {}
        # transformers 5.0 may write both forms.
        if by_kind and not by_kind.keys() & {FULL, SLIDING}:
            raise ValueError(f"rope_parameters has {min(by_kind)} outside a kind of layer")
        rope = {
            "rope_theta": s["global_rope_theta" if kind == FULL else "local_rope_theta"],
            "rope_scaling": (by_kind.get(kind) or {}) | (s.get("rope_scaling") or {}),
            "max_position_embeddings": s["max_position_embeddings"],
        }
        head_width = s["hidden_size"] // s["num_attention_heads"]
        return TransformerSpec(
            width=s["hidden_size"],
            layers=s["num_hidden_layers"],
            heads=s["num_attention_heads"],
            key_heads=s["num_attention_heads"],
            head_width=head_width,
            mlp_width=s["intermediate_size"],
            activation=activation(s, "hidden_activation"),
            epsilon=s["norm_eps"],
            norm_bias=s["norm_bias"],
            wide_range=True,  # An MLP of ModernBERT-base gives 40,000 on plain text.
            **rotary.rotation(rope, head_width),
            query_key_value_bias=s["attention_bias"],
            output_bias=s["attention_bias"],
            mlp_bias=s["mlp_bias"],
            stem_dropout=s["embedding_dropout"],
            attention_dropout=first_set(s, "probability_dropout", "attention_dropout"),
            attention_output_dropout=s["attention_dropout"],
            activation_dropout=s["mlp_dropout"],
        )

    def layers(self, s: Settings) -> list[TransformerSpec]:
        slides = (i % s["global_attn_every_n_layers"] for i in range(s["num_hidden_layers"]))
        stated = s.get("sliding_window")
        reach = s["local_attention"] // 2 if stated is None else stated
        windowed = with_windows(s, self.spec(s, SLIDING), reach + 1, slides)
        first, *rest = (own if own.window else self.spec(s) for own in windowed)
        return [replace(first, attention_norm=False), *rest]

    def check(self, s: Settings) -> object:
        return self.layers(s)

    def max_positions(self, s: Settings) -> int:
        return s["max_position_embeddings"]

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        spec, vocabulary, positions = self.spec(s), s["vocab_size"], self.max_positions(s)
        stem = TextStem(spec, rngs, vocabulary=vocabulary, positions=positions, normalised=True)
        return TextTransformer(spec, stem, rngs, PreNormBlock, GatedFeedForward, self.layers(s))

    def backbone_rows(self, s: Settings) -> list[Row]:
        fused = ["attention/query", "attention/key", "attention/value"]
        block = [
            *layer_norm("attention_norm", "attn_norm", s["norm_bias"]),
            *linear(fused, "attn.Wqkv", s["attention_bias"]),
            *linear("attention/output", "attn.Wo", s["attention_bias"]),
            *layer_norm("mlp_norm", "mlp_norm", s["norm_bias"]),
            *linear(["mlp/gate", "mlp/up"], "mlp.Wi", s["mlp_bias"]),
            *linear("mlp/down", "mlp.Wo", s["mlp_bias"]),
        ]
        blocks = each_block(s["num_hidden_layers"], "layers", block)
        return [
            *embedding("stem/tokens", "embeddings.tok_embeddings"),
            *layer_norm("stem/norm", "embeddings.norm", s["norm_bias"]),
            *(row for row in blocks if not row.theirs.startswith("layers.0.attn_norm.")),
            *layer_norm("norm", "final_norm", s["norm_bias"]),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        """All four start with the dense layer and the norm that were pretrained."""
        if (pooling := s["classifier_pooling"]) not in ("cls", "mean"):
            raise not_implemented("classifier_pooling", pooling, "cls and mean")
        shared: dict[str, Any] = {
            "activation": activation(s, "classifier_activation"),
            "dense": "head.dense",
            "dense_bias": s["classifier_bias"],
            "norm": "head.norm",
        }
        options = shared | {"norm_like": self.spec(s), "dropout": s["classifier_dropout"]}
        width, bias = s["hidden_size"], "decoder.bias" if s["decoder_bias"] else None
        classifier = text_classifier(width, "classifier", averages=pooling == "mean", **options)
        language = masked_lm(s, **shared, norm_bias=s["norm_bias"], output="decoder", bias=bias)
        return {
            "classification": classifier._replace(poolings=POOLINGS),
            "token_classification": token_classifier(width, "classifier", **options),
            "question_answering": question_answering(width, "classifier", **options),
            "masked_lm": language,
        }
