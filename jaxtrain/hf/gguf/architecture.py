"""A model's settings and tensors, as llama.cpp's code for its family reads them.

That code fixes much that a config.json may vary. What it would compute differently is refused.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH

from jaxtrain.errors import UserError
from jaxtrain.hf import rotary
from jaxtrain.hf.families.llama import Llama
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.tensors import Tensor
from jaxtrain.hf.weight_map import Row
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.positions import frequencies

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's, and what it assumes."""

    key: MODEL_ARCH
    activation: str = "silu"
    pairs_neighbours: bool = False
    """Whether it rotates neighbouring features together. transformers pairs a head's two halves."""
    scalings: tuple[str, ...] = ("linear", "yarn")
    biased: tuple[str, ...] = ()
    """The layers that may have a bias."""
    rotary_period: int | None = None
    """One layer in this many has no positional encoding."""
    window_period: int | None = None
    """If it has sliding windows: one layer in this many sees everything, unless the file says."""
    largest_depth: int | None = None
    """It recognises Gemma 27B by its number of layers, and scales that model's scores otherwise."""

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.key]


_QKV = ("attn_q", "attn_k", "attn_v")
_LLAMA = Architecture(
    MODEL_ARCH.LLAMA,
    pairs_neighbours=True,
    scalings=("linear", "yarn", "llama3"),
    biased=(*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
)
_GEMMA: dict[str, Any] = {"activation": "gelu_tanh", "scalings": ("linear",)}
_GEMMA3 = Architecture(MODEL_ARCH.GEMMA3, **_GEMMA, window_period=6, largest_depth=62)
ARCHITECTURES = {
    "gemma2": Architecture(MODEL_ARCH.GEMMA2, **_GEMMA, window_period=2, largest_depth=46),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(MODEL_ARCH.QWEN2, biased=_QKV),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "smollm3": Architecture(MODEL_ARCH.SMOLLM3, pairs_neighbours=True, rotary_period=4),
}
"""By `model_type`."""


class Translation:
    """Of one model into llama.cpp's terms."""

    def __init__(self, model: Pretrained) -> None:
        if (kind := model.config["model_type"]) not in ARCHITECTURES:
            raise UserError(
                f"--format gguf is for models of type {', '.join(ARCHITECTURES)}, and this one is "
                f"{kind}. Use --format hf, then llama.cpp's own converter if it has that type."
            )
        self.model, self.architecture = model, ARCHITECTURES[kind]
        assert isinstance(model.family, Llama)
        self._family, self._layers = model.family, model.family.layers(model.settings)
        self._spec = self._layers[0]
        self._check()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        spec = self._spec
        writer.add_block_count(spec.layers)
        writer.add_context_length(self._context())
        writer.add_embedding_length(spec.width)
        writer.add_feed_forward_length(spec.mlp_width)
        writer.add_head_count(spec.heads)
        writer.add_head_count_kv(spec.key_heads)
        writer.add_key_length(spec.head_width)
        writer.add_value_length(spec.head_width)
        writer.add_layer_norm_rms_eps(spec.epsilon)
        self._describe_rotation(writer)
        if self.architecture.window_period:
            self._describe_windows(writer)
        if spec.score_cap:
            writer.add_attn_logit_softcapping(float(spec.score_cap))
        if spec.logit_cap:
            writer.add_final_logit_softcapping(float(spec.logit_cap))

    def tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By llama.cpp's names, from those of transformers. None is read yet."""
        rope, found = self._rope(), {}
        if rope["rope_type"] == "llama3":  # The file holds what each pair's speed is divided by.
            plain = frequencies(self._spec.head_width, float(rope["rope_theta"]))
            found["rope_freqs.weight"] = Tensor.of(plain / self._spec.rotary)
        for row, name, layer in self._names():
            found[name] = self._converted(layer, stored[row.theirs])
        return found

    def weights(self, written: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By our paths, from a file's tensors."""
        found: dict[str, Tensor] = {}
        for row, name, layer in self._names():
            if name in written:
                found |= row.load(self._converted(layer, written[name], back=True))
        return found

    def _names(self) -> Iterator[tuple[Row, str, str]]:
        """Each row of the weight map, with llama.cpp's names for its tensor and its layer."""
        names = gguf.get_tensor_name_map(self.architecture.key, self._spec.layers)
        for row in self._family.rows(self.model.settings, "causal_lm"):
            inner = row.theirs.removeprefix(f"{self._family.prefix}.")
            usual = "lm_head.weight" if row.ours[0].startswith("head/") else f"model.{inner}"
            name = names.get_name(usual, try_suffixes=(".weight", ".bias")) or "."
            layer, role = name.split(".")[-2:]
            if not layer or (role == "bias" and layer not in self.architecture.biased):
                raise self._refusal(f"has no place for the tensor {row.theirs}")
            yield row, name, layer

    def _converted(self, layer: str, tensor: Tensor, back: bool = False) -> Tensor:
        spec = self._spec
        if self.architecture.pairs_neighbours and layer in ("attn_q", "attn_k"):
            halves = np.arange(tensor.shape[0]).reshape(-1, 2, spec.head_width // 2)
            order = halves.swapaxes(1, 2).ravel()
            return tensor._replace(read=lambda: tensor.read()[order.argsort() if back else order])
        # Gemma stores a norm's scale less one. Its own scale for scores goes into the queries.
        shift = 1 if spec.norm == "offset_rms" and layer.endswith("norm") else 0
        last_of_queries = "attn_q_norm" if spec.query_key_norm else "attn_q"
        scale = self._query_correction() if layer == last_of_queries else 1
        if shift == 0 and math.isclose(scale, 1):
            return tensor
        wide = tensor.astype(np.dtype(np.float32))
        if back:
            return wide._replace(read=lambda: wide.read() / scale - shift)
        return wide._replace(read=lambda: (wide.read() + shift) * scale)

    def _query_correction(self) -> float:
        spec = self._spec
        is_largest = spec.layers == self.architecture.largest_depth
        assumed = spec.width // spec.heads if is_largest else spec.head_width
        return spec.score_scale * math.sqrt(assumed) if spec.score_scale else 1

    def _check(self) -> None:
        spec, architecture = self._spec, self.architecture
        if spec.activation != architecture.activation:
            raise self._refusal(f"has no {spec.activation} activation")
        if architecture.key == MODEL_ARCH.GEMMA2:
            for key in ("tie_word_embeddings", "attn_logit_softcapping", "final_logit_softcapping"):
                self._require(key, self.model.settings[key])
        if architecture.key == MODEL_ARCH.QWEN2:
            self._require("head_dim", spec.head_width * spec.heads == spec.width)
        if period := architecture.rotary_period:
            turns = [bool(layer.rotary) for layer in self._layers]
            if turns != _all_but_every(period, spec.layers):
                raise self._refusal(f"cannot have no_rope_layers set to {list(map(int, turns))}")

    def _context(self) -> int:
        """The context length. Without sliding windows, the model is exact only up to its window."""
        longest = self.model.max_positions
        assert longest
        window = min(layer.window or longest for layer in self._layers)
        if window >= longest or self.architecture.window_period:
            return longest
        logger.warning(
            "llama.cpp has no sliding window for %s, so the file allows %d tokens, not %d.",
            *(self.model.family.name, window, longest),
        )
        return window

    def _describe_windows(self, writer: gguf.GGUFWriter) -> None:
        slides = [bool(layer.window) for layer in self._layers]
        period = self.architecture.window_period or 1
        if slides != _all_but_every(period, len(slides)):
            period = [*slides, False].index(False) + 1
            self._require("layer_types", slides == _all_but_every(period, len(slides)))
            writer.add_sliding_window_pattern(period)
        writer.add_sliding_window(self._spec.window or self._context())
        if self.architecture.key == MODEL_ARCH.GEMMA3 and self._spec.window:
            local = self._as_linear(self._spec)
            if local["rope_type"] != "default":
                raise self._refusal("cannot scale the rotary positions of its sliding layers")
            writer.add_rope_freq_base_swa(local["rope_theta"])

    def _describe_rotation(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope()
        if (scaling := rope["rope_type"]) not in ("default", *self.architecture.scalings):
            raise self._refusal(f"has no {scaling} scaling of rotary positions")
        writer.add_rope_dimension_count(self._spec.head_width)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if scaling == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(rope["factor"]))
        if scaling == "yarn":
            for key, fixed in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
                if rope.get(key) not in (None, fixed):
                    raise self._refusal(f"cannot set YaRN's {key} to {rope[key]}")
            context = rope["original_max_position_embeddings"]
            factor = rope["factor"] or self.model.settings["max_position_embeddings"] / context
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(float(factor))
            writer.add_rope_scaling_orig_ctx_len(context)
            usual_gain = 1 + 0.1 * math.log(max(factor, 1))  # llama.cpp applies this by itself.
            writer.add_rope_scaling_attn_factors(self._spec.rotary_gain / usual_gain)

    def _rope(self) -> dict[str, Any]:
        """The rotary settings. Gemma 3 has two, and these are its global layers'."""
        if self.architecture.key == MODEL_ARCH.GEMMA3:
            return self._as_linear(self._family.spec(self.model.settings))
        return rotary.parameters(self.model.settings)

    def _as_linear(self, spec: TransformerSpec) -> dict[str, Any]:
        """The base and the factor that give a layer's speeds."""
        speeds = np.array(spec.rotary)
        base, factor = float(speeds[0] / speeds[1]) ** len(speeds), float(1 / speeds[0])
        plain = frequencies(spec.head_width, base)
        if spec.rotary_gain != 1 or not np.allclose(speeds * factor, plain, atol=0):
            raise self._refusal("has only linear scaling of rotary positions")
        scaling = "default" if factor == 1 else "linear"
        return {"rope_type": scaling, "rope_theta": base, "factor": factor}

    def _require(self, key: str, holds: object) -> None:
        if not holds:
            raise self._refusal(f"cannot have {key} set to {self.model.settings.get(key)!r}")

    def _refusal(self, limit: str) -> UserError:
        return UserError(
            f"--format gguf: llama.cpp's {self.architecture.name} {limit}, so it would not compute "
            "what this model does. Use --format hf."
        )


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]
