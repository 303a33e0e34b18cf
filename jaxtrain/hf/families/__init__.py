"""The supported families, by the `model_type` in a config.json."""

from jaxtrain.hf.families import (
    bert,
    convnext,
    deberta,
    dinov2,
    distilbert,
    gemma2,
    gemma3,
    gpt2,
    llama,
    mistral,
    modernbert,
    mpnet,
    phi3,
    qwen,
    resnet,
    roberta,
    smollm3,
    t5,
    timm_resnet,
    vit,
    whisper,
)

FAMILIES = {
    "bert": bert.BERT,
    "convnext": convnext.CONVNEXT,
    "deberta-v2": deberta.DEBERTA_V2,
    "dinov2": dinov2.DINOV2,
    "distilbert": distilbert.DISTILBERT,
    "gemma2": gemma2.GEMMA2,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": mpnet.MPNET,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "resnet": resnet.RESNET,
    "roberta": roberta.ROBERTA,
    "smollm3": smollm3.SMOLLM3,
    "t5": t5.T5,
    "vit": vit.VIT,
    "whisper": whisper.WHISPER,
    "xlm-roberta": roberta.XLM_ROBERTA,
}

TIMM_FAMILIES = dict.fromkeys(timm_resnet.ARCHITECTURES, timm_resnet.RESNET)
"""By the `architecture` in timm's config.json."""
