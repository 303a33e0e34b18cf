"""The supported families, by the `model_type` in a config.json."""

from jaxtrain.hf.families.bert import Bert
from jaxtrain.hf.families.convnext import ConvNext
from jaxtrain.hf.families.deberta import DebertaV2
from jaxtrain.hf.families.dinov2 import Dinov2
from jaxtrain.hf.families.distilbert import DistilBert
from jaxtrain.hf.families.gemma import Gemma2, Gemma3, Gemma3Text
from jaxtrain.hf.families.gpt2 import GPT2
from jaxtrain.hf.families.llama import Llama
from jaxtrain.hf.families.mistral import Mistral
from jaxtrain.hf.families.modernbert import ModernBert
from jaxtrain.hf.families.mpnet import MPNet
from jaxtrain.hf.families.phi3 import Phi3
from jaxtrain.hf.families.qwen import Qwen2, Qwen3
from jaxtrain.hf.families.resnet import ResNet
from jaxtrain.hf.families.roberta import Roberta, XLMRoberta
from jaxtrain.hf.families.smollm3 import SmolLM3
from jaxtrain.hf.families.t5 import T5
from jaxtrain.hf.families.timm_resnet import ARCHITECTURES, TimmResNet
from jaxtrain.hf.families.vit import ViT
from jaxtrain.hf.families.whisper import Whisper

FAMILIES = {
    "bert": Bert(),
    "convnext": ConvNext(),
    "deberta-v2": DebertaV2(),
    "dinov2": Dinov2(),
    "distilbert": DistilBert(),
    "gemma2": Gemma2(),
    "gemma3": Gemma3(),
    "gemma3_text": Gemma3Text(),
    "gpt2": GPT2(),
    "llama": Llama(),
    "mistral": Mistral(),
    "modernbert": ModernBert(),
    "mpnet": MPNet(),
    "phi3": Phi3(),
    "qwen2": Qwen2(),
    "qwen3": Qwen3(),
    "resnet": ResNet(),
    "roberta": Roberta(),
    "smollm3": SmolLM3(),
    "t5": T5(),
    "vit": ViT(),
    "whisper": Whisper(),
    "xlm-roberta": XLMRoberta(),
}

TIMM_FAMILIES = dict.fromkeys(ARCHITECTURES, TimmResNet())
"""By the `architecture` in timm's config.json."""
