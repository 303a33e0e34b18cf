"""Whisper: pre-norm blocks over a log-mel spectrogram. Its decoder is one of its heads."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head
from jaxtrain.hf.settings import Settings, activation
from jaxtrain.hf.weight_map import (
    TRANSPOSED,
    Row,
    each_block,
    embedding,
    layer_norm,
    linear,
    within,
)
from jaxtrain.models import audio
from jaxtrain.models.encoder_decoder import Decoder, EncoderDecoder
from jaxtrain.models.heads import OUTPUT_LAYER, VocabularyHead
from jaxtrain.models.layers import TransformerSpec


def attention_rows(ours: str, theirs: str) -> list[Row]:
    return [
        *layer_norm(f"{ours}_norm", f"{theirs}_layer_norm"),
        *linear(f"{ours}/query", f"{theirs}.q_proj"),
        *linear(f"{ours}/key", f"{theirs}.k_proj", bias=False),
        *linear(f"{ours}/value", f"{theirs}.v_proj"),
        *linear(f"{ours}/output", f"{theirs}.out_proj"),
    ]


BLOCK = [
    *attention_rows("attention", "self_attn"),
    *layer_norm("mlp_norm", "final_layer_norm"),
    *linear("mlp/up", "fc1"),
    *linear("mlp/down", "fc2"),
]


class Whisper(Family):
    name = "Whisper"
    prefix = "model"
    modality = "audio"
    processor = "WhisperTokenizer"
    defaults = {
        "d_model": 384,
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "decoder_ffn_dim": 1536,
        "vocab_size": 51865,
        "max_target_positions": 448,
        "tie_word_embeddings": True,
        "activation_function": "gelu",
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "classifier_proj_size": 256,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
    }
    dropouts = ["dropout", "activation_dropout"]
    attention_dropouts = ["attention_dropout"]
    aliases = {
        "num_key_value_heads": "encoder_attention_heads",
        "num_attention_heads": "encoder_attention_heads",
        "hidden_size": "d_model",
        "num_hidden_layers": "encoder_layers",
    }
    fixed = {
        "apply_spec_augment": False,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
        "use_weighted_layer_sum": False,
        "tie_word_embeddings": True,
    }

    def spec(self, s: Settings, side: str = "encoder") -> TransformerSpec:
        heads = s[f"{side}_attention_heads"]
        return TransformerSpec(
            width=s["d_model"],
            layers=s[f"{side}_layers"],
            heads=heads,
            key_heads=heads,
            head_width=s["d_model"] // heads,
            mlp_width=s[f"{side}_ffn_dim"],
            activation=activation(s, "activation_function"),
            epsilon=1e-5,
            key_bias=False,
            stem_dropout=s["dropout"],
            attention_dropout=s["attention_dropout"],
            attention_output_dropout=s["dropout"],
            activation_dropout=s["activation_dropout"],
            mlp_dropout=s["dropout"],
        )

    def max_samples(self, s: Settings) -> int:
        return s["max_source_positions"] * audio.SAMPLES_PER_POSITION

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> audio.AudioTransformer:
        spec, positions = self.spec(s), s["max_source_positions"]
        stem = audio.AudioStem(spec, rngs, bands=s["num_mel_bins"], positions=positions)
        return audio.AudioTransformer(spec, stem, rngs)

    def backbone_rows(self, s: Settings) -> list[Row]:
        return [
            *linear("stem/first", "encoder.conv1", codec=TRANSPOSED),
            *linear("stem/second", "encoder.conv2", codec=TRANSPOSED),
            *embedding("stem/positions", "encoder.embed_positions"),
            *each_block(s["encoder_layers"], "encoder.layers", BLOCK),
            *layer_norm("norm", "encoder.layer_norm"),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        return {"classification": self._classifier(s), "seq2seq": self._decoder(s)}

    def rows(self, s: Settings, head: str) -> list[Row]:
        rows = super().rows(s, head)
        if head == "classification":  # That class holds the encoder itself, with no `prefix`.
            return [row._replace(theirs=row.theirs.removeprefix("model.")) for row in rows]
        return rows

    def _classifier(self, s: Settings) -> Head:
        def attach(backbone: nnx.Module, outputs: int, rngs: nnx.Rngs) -> audio.AudioClassifier:
            head = audio.ProjectedClassifier(s["d_model"], s["classifier_proj_size"], outputs, rngs)
            return audio.AudioClassifier(backbone, head)

        rows = linear("head/projector", "projector") + linear(OUTPUT_LAYER, "classifier")
        return Head("ForAudioClassification", None, attach, rows)

    def _decoder(self, s: Settings) -> Head:
        spec, size = replace(self.spec(s, "decoder"), causal=True), s["vocab_size"]

        def attach(encoder: nnx.Module, _: int | None, rngs: nnx.Rngs) -> EncoderDecoder:
            decoder = Decoder(spec, rngs, vocabulary=size, positions=s["max_target_positions"])
            return EncoderDecoder(encoder, decoder, VocabularyHead(spec, size, rngs))

        block = BLOCK + attention_rows("cross_attention", "encoder_attn")
        rows = [
            Row(("tokens/embedding",), "embed_tokens.weight", copies=("proj_out.weight",)),
            *embedding("positions", "embed_positions"),
            *each_block(s["decoder_layers"], "layers", block),
            *layer_norm("norm", "layer_norm"),
        ]
        rows = within("decoder", "model.decoder", rows)
        return Head("ForConditionalGeneration", None, attach, rows)
