"""What to suggest in place of a model whose family jaxtrain does not have."""

from jaxtrain.hf.settings import Settings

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


def nearest(config: Settings) -> str:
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
