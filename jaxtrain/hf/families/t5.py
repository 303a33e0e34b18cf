"""T5 and Flan-T5: an encoder and a decoder that encode positions as a bias on attention."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head
from jaxtrain.hf.settings import Settings, activation, first_set
from jaxtrain.hf.weight_map import Row, each_block, embedding, linear, rms_norm, within
from jaxtrain.models.blocks import FeedForward, GatedFeedForward
from jaxtrain.models.encoder_decoder import Decoder, EncoderDecoder
from jaxtrain.models.heads import VocabularyHead
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.positions import RelativeBias
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

_EMBEDDINGS = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"


class T5(Family):
    name = "T5"
    prefix = ""
    processor = "T5Tokenizer"
    defaults = {
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_decoder_layers": None,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "attention_dropout": None,  # Ours, for the setting of that name. transformers has one rate.
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
    }
    # transformers 5 writes that every T5 is tied, and tells Flan-T5 by this other setting.
    aliases = {"scale_decoder_outputs": "tie_word_embeddings"}
    fixed = {"is_encoder_decoder": True}
    dropouts = ["dropout_rate"]
    attention_dropouts = ["attention_dropout"]
    ignored = ["*EncDecAttention.relative_attention_bias.weight"]

    def spec(self, s: Settings) -> TransformerSpec:
        name = s["feed_forward_proj"].replace("gated-gelu", "gelu_new").removeprefix("gated-")
        rates = "stem", "attention_output", "activation", "mlp", "output"
        return TransformerSpec(
            width=s["d_model"],
            layers=s["num_layers"],
            heads=s["num_heads"],
            key_heads=s["num_heads"],
            head_width=s["d_kv"],
            mlp_width=s["d_ff"],
            activation=activation({"dense_act_fn": name, **s}, "dense_act_fn"),
            epsilon=s["layer_norm_epsilon"],
            norm="rms",
            rotary=(),
            score_scale=1.0,
            query_key_value_bias=False,
            output_bias=False,
            mlp_bias=False,
            attention_dropout=first_set(s, "attention_dropout", "dropout_rate"),
            **{f"{place}_dropout": s["dropout_rate"] for place in rates},
        )

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        stem = TextStem(self.spec(s), rngs, vocabulary=s["vocab_size"], positions=0)
        bias = position_bias(s, False, rngs)
        return TextTransformer(self.spec(s), stem, rngs, mlp=mlp(s), position_bias=bias)

    def backbone_rows(self, s: Settings) -> list[Row]:
        own = stack_rows(s, s["num_layers"], {"attention": "SelfAttention"})
        shared = Row(("stem/tokens/embedding",), _EMBEDDINGS[0], others=_EMBEDDINGS[1:])
        return [shared, *(row._replace(theirs=f"encoder.{row.theirs}") for row in own)]

    def heads(self, s: Settings) -> dict[str, Head]:
        tied, layers = s["tie_word_embeddings"], s["num_decoder_layers"] or s["num_layers"]

        def attach(encoder: nnx.Module, _: int | None, rngs: nnx.Rngs) -> EncoderDecoder:
            spec = replace(self.spec(s), layers=layers, causal=True)
            bias, scale = position_bias(s, True, rngs), s["d_model"] ** (-0.5 * tied)
            decoder = Decoder(spec, rngs, mlp=mlp(s), position_bias=bias, output_scale=scale)
            head = VocabularyHead(spec, s["vocab_size"], rngs, tied=tied)
            return EncoderDecoder(encoder, decoder, head)

        both = {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
        own = within("decoder", "decoder", stack_rows(s, layers, both))
        own += [] if tied else [Row(("head/embedding",), "lm_head.weight", others=_EMBEDDINGS)]
        output = ("lm_head.weight",) if tied else ()
        return {"seq2seq": Head("ForConditionalGeneration", "SEQ_2_SEQ_LM", attach, own, output)}


def mlp(s: Settings) -> type[FeedForward]:
    return GatedFeedForward if s["feed_forward_proj"].startswith("gated-") else FeedForward


def position_bias(s: Settings, causal: bool, rngs: nnx.Rngs) -> RelativeBias:
    sizes = s["relative_attention_num_buckets"], s["relative_attention_max_distance"]
    return RelativeBias(s["num_heads"], *sizes, causal, rngs)


def stack_rows(s: Settings, layers: int, attentions: dict[str, str]) -> list[Row]:
    block = []
    for index, (ours, theirs) in enumerate(attentions.items()):
        block += rms_norm(f"{ours}_norm", f"layer.{index}.layer_norm")
        for layer in ("query", "key", "value", "output"):
            block += linear(f"{ours}/{layer}", f"layer.{index}.{theirs}.{layer[0]}", bias=False)
    last, gated = f"layer.{len(attentions)}", mlp(s) is GatedFeedForward
    for ours, theirs in ({"gate": "wi_0", "up": "wi_1"} if gated else {"up": "wi"}).items():
        block += linear(f"mlp/{ours}", f"{last}.DenseReluDense.{theirs}", bias=False)
    block += linear("mlp/down", f"{last}.DenseReluDense.wo", bias=False)
    return [
        *embedding("position_bias", "block.0.layer.0.SelfAttention.relative_attention_bias"),
        *each_block(layers, "block", block + rms_norm("mlp_norm", f"{last}.layer_norm")),
        *rms_norm("norm", "final_layer_norm"),
    ]
