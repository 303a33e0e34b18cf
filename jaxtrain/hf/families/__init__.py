"""The supported families: which one a config.json names, or which to suggest in its place."""

from jaxtrain.errors import UserError
from jaxtrain.hf.families import timm
from jaxtrain.hf.families.bert import Bert, DistilBert, MPNet, Roberta, XLMRoberta
from jaxtrain.hf.families.convnext import ConvNext
from jaxtrain.hf.families.deberta import DebertaV2
from jaxtrain.hf.families.gemma import Gemma2, Gemma3, Gemma3Text
from jaxtrain.hf.families.gpt2 import GPT2
from jaxtrain.hf.families.llama import Llama, Mistral, Phi3, Qwen2, Qwen3, SmolLM3
from jaxtrain.hf.families.modernbert import ModernBert
from jaxtrain.hf.families.resnet import ResNet
from jaxtrain.hf.families.t5 import T5
from jaxtrain.hf.families.vit import Dinov2, ViT
from jaxtrain.hf.families.whisper import Whisper
from jaxtrain.hf.family import Family
from jaxtrain.hf.settings import Settings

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
"""By `model_type`."""

# A family of ours, a model of it, and the `model_type`s that it can stand in for.
_STAND_INS = {
    "bert": ("google-bert/bert-base-uncased", "electra ernie convbert funnel fnet megatron-bert"),
    "convnext": ("facebook/convnext-tiny-224", "convnextv2 efficientnet regnet bit focalnet"),
    "deberta-v2": ("microsoft/deberta-v3-base", "deberta"),
    "dinov2": ("facebook/dinov2-small", "swin swinv2 beit clip siglip siglip2 dinov3_vit"),
    "distilbert": ("distilbert/distilbert-base-uncased", "albert mobilebert squeezebert"),
    "gemma3_text": ("google/gemma-3-1b-it", "gemma gemma3n gemma4 recurrent_gemma paligemma"),
    "gpt2": ("openai-community/gpt2", "openai-gpt gpt_neo gpt_neox gptj gpt_bigcode opt bloom"),
    "llama": ("HuggingFaceTB/SmolLM2-360M-Instruct", "falcon mpt olmo olmo2 granite stablelm"),
    "mistral": ("mistralai/Mistral-7B-Instruct-v0.3", "mixtral ministral mistral3"),
    "modernbert": ("answerdotai/ModernBERT-base", "longformer big_bird nomic_bert roformer"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "xlnet"),
    "phi3": ("microsoft/Phi-4-mini-instruct", "phi phimoe"),
    "qwen3": ("Qwen/Qwen3-0.6B", "qwen qwen2_moe qwen2_vl qwen3_5"),
    "resnet": ("microsoft/resnet-50", "mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2"),
    "t5": ("google/flan-t5-small", "bart mbart pegasus marian led m2m_100 mt5 umt5 longt5"),
    "vit": ("google/vit-base-patch16-224", "deit levit"),
    "whisper": (
        "openai/whisper-tiny",
        "wav2vec2 wav2vec2-bert hubert wavlm speech_to_text audio-spectrogram-transformer",
    ),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", "camembert flaubert xlm rembert"),
}
_BY_CLASS_ENDING = {
    "ForCausalLM": "llama",
    "LMHeadModel": "llama",
    "ForMaskedLM": "modernbert",
    "ForSequenceClassification": "modernbert",
    "ForTokenClassification": "modernbert",
    "ForQuestionAnswering": "modernbert",
    "ForImageClassification": "dinov2",
    "ForAudioClassification": "whisper",
    "ForCTC": "whisper",
}
_BY_TIMM_WORD = {"dinov2": "dinov2", "convnext": "convnext", "vit_": "vit"}


def family_of(name: str, config: Settings) -> Family:
    if architecture := timm.architecture(config):
        if architecture in timm.ARCHITECTURES:
            return timm.TimmResNet()
        others = [_STAND_INS[own][0] for word, own in _BY_TIMM_WORD.items() if word in architecture]
        advice = f"Use {others[0]}, or one of timm's" if others else "Choose one of timm's"
        raise UserError(
            f"model.pretrained: {name} is timm's {architecture}, which jaxtrain does not "
            f"implement. {advice} ResNets, such as timm/resnet50.a1_in1k: "
            f"{', '.join(timm.ARCHITECTURES)}."
        )
    supported = ", ".join(FAMILIES)
    kind = config.get("model_type")
    family = FAMILIES.get(kind) if isinstance(kind, str) else None
    modules = {  # Each is named as `module.Class`, perhaps after `repository--`.
        str(code).rpartition("--")[2].partition(".")[0]
        for key, code in (config.get("auto_map") or {}).items()
        if key.startswith("AutoModel")
    }
    if modules - {family.built_in_code if family else None}:
        raise UserError(
            f"model.pretrained: {name} needs remote code, which jaxtrain never runs. "
            f"{_nearest(config)}If it is really one of {supported}, convert it: load it with that "
            "class of transformers, call save_pretrained, and remove auto_map from the new "
            "config.json."
        )
    if family is None:
        raise UserError(
            f"model.pretrained: {name} has model_type {kind!r}. {_nearest(config)}"
            f"Choose one of: {supported}."
        )
    return family


def _nearest(config: Settings) -> str:
    """A sentence that ends in a space, or nothing if the config gives no clue."""
    kind, classes = str(config.get("model_type")), config.get("architectures")
    head = str(classes[0]) if classes and isinstance(classes, list) else ""
    candidates = [
        *(family for family, (_, kinds) in _STAND_INS.items() if kind in kinds.split()),
        *(family for family in _STAND_INS if kind.startswith(family)),  # Such as qwen3_moe.
        *(family for ending, family in _BY_CLASS_ENDING.items() if head.endswith(ending)),
    ]
    if not candidates:
        return ""
    return f"The nearest that works is {candidates[0]}, such as {_STAND_INS[candidates[0]][0]}. "
