"""A small decoder with fresh weights."""

from flax import nnx

from jaxtrain.models.heads import ClassifierHead, LanguageModel, VocabularyHead
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.parts import Network
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer


def gpt(
    vocabulary: int,
    positions: int,
    width: int,
    layers: int,
    heads: int,
    dropout: float,
    outputs: int | None,
    rngs: nnx.Rngs,
    attention_dropout: float | None = None,
) -> Network:
    """A classifier with `outputs` outputs, or a language model if that is None."""
    spec = TransformerSpec(
        width=width,
        layers=layers,
        heads=heads,
        key_heads=heads,
        head_width=width // heads,
        mlp_width=4 * width,
        activation="gelu_tanh",
        epsilon=1e-5,
        causal=True,
        stem_dropout=dropout,
        attention_dropout=dropout if attention_dropout is None else attention_dropout,
        attention_output_dropout=dropout,
        mlp_dropout=dropout,
    )
    stem = TextStem(spec, rngs, vocabulary=vocabulary, positions=positions)
    backbone = TextTransformer(spec, stem, rngs)
    if outputs is None:
        return LanguageModel(backbone, VocabularyHead(spec, vocabulary, rngs))
    return Network(backbone, ClassifierHead(width, outputs, rngs))
