"""MPNet: RoBERTa without token types, whose layers share a learned bias by distance."""

from flax import nnx

from jaxtrain.hf.families.bert import BLOCK_DEFAULTS, STEM_ROWS
from jaxtrain.hf.families.roberta import Roberta
from jaxtrain.hf.heads import Head
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, each_block, embedding
from jaxtrain.models.blocks import PostNormBlock
from jaxtrain.models.positions import RelativeBias
from jaxtrain.models.transformer import TextTransformer

# transformers uses these, whatever the config says.
FIRST_POSITION, BUCKETS, MAX_DISTANCE = 2, 32, 128


class MPNet(Roberta):
    name = "MPNet"
    prefix = "mpnet"
    processor = "MPNetTokenizer"
    overrides_tokenizer = False
    defaults = BLOCK_DEFAULTS | {
        "vocab_size": 30527,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    }
    fixed = {"relative_attention_num_buckets": BUCKETS, "is_decoder": False, "is_causal": False}
    dropouts = ["hidden_dropout_prob"]
    block_names = Roberta.block_names | {
        "attention/query": "attention.attn.q",
        "attention/key": "attention.attn.k",
        "attention/value": "attention.attn.v",
        "attention/output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def first_position(self, s: Settings) -> int:
        return FIRST_POSITION

    def token_types(self, s: Settings) -> int:
        return 0

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        spec, stem = self.spec(s), self.stem(s, rngs)
        bias = RelativeBias(spec.heads, BUCKETS, MAX_DISTANCE, causal=False, rngs=rngs)
        return TextTransformer(spec, stem, rngs, PostNormBlock, position_bias=bias)

    def backbone_rows(self, s: Settings) -> list[Row]:
        blocks = each_block(s["num_hidden_layers"], "encoder.layer", self.block_rows())
        return STEM_ROWS + embedding("position_bias", "encoder.relative_attention_bias") + blocks

    def heads(self, s: Settings) -> dict[str, Head]:
        return super().heads({**s, "classifier_dropout": None})
