"""Heads turn a backbone's features into labels, numbers or tokens."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.layers import ACTIVATIONS, Embedding, TransformerSpec, linear, norm, uniform
from jaxtrain.models.parts import Dropout, Network, RowMask, Tokens

OUTPUT_LAYER = "head/classifier"
"""The path of a `ClassifierHead`'s last linear layer in its network."""


class ClassifierHead(nnx.Module):
    """A linear layer. Given an `activation`, a dense layer comes before it, and perhaps a norm."""

    def __init__(
        self,
        width: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        activation: str | None = None,
        dense_bias: bool = True,
        norm_like: TransformerSpec | None = None,
        input_dropout: float = 0.0,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        self.activation = activation
        self.input_dropout = Dropout(input_dropout, rngs)
        self.dense = linear(width, width, dense_bias, rngs) if activation else None
        self.norm = norm(width, norm_like, rngs) if norm_like else None
        self.dropout = Dropout(dropout, rngs)
        self.classifier = linear(width, outputs, bias, rngs)

    def __call__(self, x: Float[Array, "*slots width"]) -> Float[Array, "*slots outputs"]:
        x = self.input_dropout(x)
        if self.dense is not None and self.activation:
            x = ACTIVATIONS[self.activation](self.dense(x))
        return self.classifier(self.dropout(x if self.norm is None else self.norm(x)))


class VocabularyHead(nnx.Module):
    """What a language model adds to its backbone: nothing at all, if it is tied and causal.

    Given an `activation`, it is a masked language model's: a dense layer, a norm and a bias.
    """

    def __init__(
        self,
        spec: TransformerSpec,
        vocabulary: int,
        rngs: nnx.Rngs,
        *,
        tied: bool = True,
        activation: str | None = None,
        dense_bias: bool = True,
        bias: bool = True,
    ) -> None:
        self.activation = activation
        self.dense = linear(spec.width, spec.width, dense_bias, rngs) if activation else None
        self.norm = norm(spec.width, spec, rngs) if activation else None
        self.bias = nnx.Param(jnp.zeros(vocabulary)) if activation and bias else None
        shape = (vocabulary, spec.width)
        self.embedding = None if tied else nnx.Param(uniform()(rngs.params(), shape, jnp.float32))

    def __call__(self, x: Float[Array, "*slots width"]) -> Float[Array, "*slots width"]:
        if self.dense is None or self.norm is None or self.activation is None:
            return x
        return self.norm(ACTIVATIONS[self.activation](self.dense(x)))


class LanguageModel(Network):
    """A network that scores every token of the vocabulary.

    Its last matrix product is left to the caller, who can then take it a chunk at a time.
    """

    @property
    def tokens(self) -> Embedding:
        """The embedding of the tokens that it scores."""
        return self.backbone.stem.tokens

    def output_embedding(
        self,
    ) -> tuple[Float[Array, "vocabulary width"], Float[Array, " vocabulary"] | None, float | None]:
        """The matrix, the bias and the soft cap that make the logits."""
        own, bias = self.head.embedding, self.head.bias
        matrix = self.tokens.embedding if own is None else own
        return matrix[...], None if bias is None else bias[...], self.backbone.spec.logit_cap

    def logits(self, hidden: Float[Array, "*slots width"]) -> Float[Array, "*slots vocabulary"]:
        matrix, bias, cap = self.output_embedding()
        hidden = self.head(hidden)
        matrix = matrix.astype(hidden.dtype)  # While it trains, it is held in float32.
        logits = jnp.einsum("...w,vw->...v", hidden, matrix, preferred_element_type=jnp.float32)
        logits = logits if bias is None else logits + bias
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def __call__(  # type: ignore[override]
        self, tokens: Tokens, mask: RowMask = None
    ) -> Float[Array, "rows slots vocabulary"]:
        return self.logits(self.backbone(tokens, mask))
