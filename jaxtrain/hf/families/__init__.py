"""The supported families, by the `model_type` in a config.json."""

from jaxtrain.hf.families import bert, distilbert, gpt2, llama, qwen, resnet, roberta, vit

FAMILIES = {
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "resnet": resnet.RESNET,
    "roberta": roberta.ROBERTA,
    "vit": vit.VIT,
    "xlm-roberta": roberta.XLM_ROBERTA,
}
