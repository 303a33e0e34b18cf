"""DeBERTa-v2, whose `model_type` v3 shares: BERT with disentangled attention."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families.bert import BLOCK_DEFAULTS, Bert
from jaxtrain.hf.heads import Head, masked_lm, text_classifier
from jaxtrain.hf.settings import Settings, activation, first_set, not_implemented
from jaxtrain.hf.weight_map import TRANSPOSED, Row, each_block, embedding, layer_norm, linear
from jaxtrain.models.disentangled import DisentangledSpec, DisentangledTransformer


class DebertaV2(Bert):
    name = "DebertaV2"
    prefix = "deberta"
    processor = "DebertaV2Tokenizer"
    defaults = BLOCK_DEFAULTS | {
        "vocab_size": 128100,
        "max_position_embeddings": 512,
        "type_vocab_size": 0,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "layer_norm_eps": 1e-7,
        "position_biased_input": True,
        "relative_attention": False,
        "max_relative_positions": -1,
        "position_buckets": -1,
        "pos_att_type": None,
        "share_att_key": False,
        "norm_rel_ebd": "none",
        "conv_kernel_size": 0,
        "conv_act": "tanh",
        "pooler_hidden_act": "gelu",
        "pooler_dropout": 0.0,
        "cls_dropout": None,
        "legacy": True,
        "tie_word_embeddings": True,
    }
    fixed = {"conv_groups": 1}
    dropouts = ["hidden_dropout_prob", "pooler_dropout", "cls_dropout"]
    ignored = [  # What pretraining left in the published files.
        "*embeddings.position_ids",
        "*embeddings.position_embeddings.*",
        "*embeddings.word_embeddings._weight",
        "lm_predictions.*",
        "mask_predictions.*",
        "cls.predictions.*",
    ]
    block_names = Bert.block_names | {
        "attention/query": "attention.self.query_proj",
        "attention/key": "attention.self.key_proj",
        "attention/value": "attention.self.value_proj",
    }

    def spec(self, s: Settings) -> DisentangledSpec:
        plain, relative, buckets = super().spec(s), s["relative_attention"], s["position_buckets"]
        head_width = s.get("attention_head_size") or plain.head_width
        terms = {"c2p", "p2c"} & set(_listed(s["pos_att_type"]))
        reach = max(s["max_relative_positions"], 0) or s["max_position_embeddings"]
        shared = replace(
            plain,
            head_width=head_width,
            rotary=None if s["position_biased_input"] else (),
            score_scale=(head_width * (1 + len(terms))) ** -0.5,
        )
        return DisentangledSpec(
            **vars(shared),
            span=(buckets if buckets > 0 else reach) if relative else 0,
            max_distance=reach if buckets > 0 else None,
            distance_norm="layer_norm" in _listed(s["norm_rel_ebd"]),
            distance_dropout=s["hidden_dropout_prob"],
            distance_keys=relative and "c2p" in terms,
            distance_queries=relative and "p2c" in terms,
            shared_projections=s["share_att_key"],
        )

    def layers(self, s: Settings) -> list[DisentangledSpec]:
        """Only the first may have a convolution, as it does in v2."""
        if s.get("embedding_size") not in (None, s["hidden_size"]):
            raise not_implemented("embedding_size", s["embedding_size"], "that of hidden_size")
        if (taps := max(s["conv_kernel_size"], 0)) and taps % 2 == 0:
            raise not_implemented("conv_kernel_size", taps, "odd sizes")
        spec = self.spec(s)
        first = replace(spec, taps=taps, convolution_activation=activation(s, "conv_act"))
        return [first if taps else spec] + [spec] * (spec.layers - 1)

    def check(self, s: Settings) -> object:
        return self.layers(s)

    def max_positions(self, s: Settings) -> int | None:
        return s["max_position_embeddings"] if s["position_biased_input"] else None

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> DisentangledTransformer:
        return DisentangledTransformer(self.layers(s), self.stem(s, rngs), rngs)

    def backbone_rows(self, s: Settings) -> list[Row]:
        spec, block = self.layers(s)[0], self.block_rows()
        if spec.distance_keys and not spec.shared_projections:
            block += linear("attention/distance_key", "attention.self.pos_key_proj")
        if spec.distance_queries and not spec.shared_projections:
            block += linear("attention/distance_query", "attention.self.pos_query_proj")
        found = [
            *embedding("stem/tokens", "embeddings.word_embeddings"),
            *layer_norm("stem/norm", "embeddings.LayerNorm"),
            *each_block(spec.layers, "encoder.layer", block),
        ]
        if s["position_biased_input"]:
            found += embedding("stem/positions", "embeddings.position_embeddings")
        if s["type_vocab_size"]:
            found += embedding("stem/types", "embeddings.token_type_embeddings")
        if spec.span:
            found += embedding("distances", "encoder.rel_embeddings")
        if spec.distance_norm:
            found += layer_norm("distance_norm", "encoder.LayerNorm")
        if spec.taps:
            ours = "blocks/layers/0/convolution"
            found += [
                Row((f"{ours}/filters",), "encoder.conv.conv.weight", TRANSPOSED),
                Row((f"{ours}/bias",), "encoder.conv.conv.bias"),
                *layer_norm(f"{ours}_norm", "encoder.conv.LayerNorm"),
            ]
        return found

    def heads(self, s: Settings) -> dict[str, Head]:
        found = super().heads({**s, "classifier_dropout": None})
        found["classification"] = text_classifier(
            s["hidden_size"],
            "classifier",
            dense="pooler.dense",
            activation=activation(s, "pooler_hidden_act"),
            input_dropout=s["pooler_dropout"],
            dropout=first_set(s, "cls_dropout", "hidden_dropout_prob"),
        )
        if not s["legacy"]:
            found["masked_lm"] = masked_lm(
                s,
                activation(s, "hidden_act"),
                dense="lm_predictions.lm_head.dense",
                norm="lm_predictions.lm_head.LayerNorm",
                output=None,
                bias="lm_predictions.lm_head.bias",
            )
        return found


def _listed(value: str | list[str] | None) -> list[str]:
    return [x.strip() for x in value.lower().split("|")] if isinstance(value, str) else value or []
