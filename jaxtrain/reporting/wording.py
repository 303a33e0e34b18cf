"""Formats figures and names for display."""

from typing import Any

from jaxtrain.reporting.metrics_file import is_number

_NAMES = {
    "bleu": "BLEU",
    "f1": "F1",
    "flops_utilisation": "FLOP utilisation",
    "macro_f1": "macro F1",
    "mae": "MAE",
    "mcc": "MCC",
    "mrr": "MRR",
    "qwk": "QWK",
    "r2": "R²",
    "rmse": "RMSE",
    "rmsle": "RMSLE",
    "roc_auc": "ROC AUC",
    "rouge_l": "ROUGE-L",
    "spearman": "Spearman",
    "wer": "WER",
}


def metric_name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def number(value: Any) -> str:
    if not is_number(value):
        return "n/a"
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
    )


def shortened(text: Any, limit: int) -> str:
    text = str(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
