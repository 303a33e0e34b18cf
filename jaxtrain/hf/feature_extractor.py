"""An audio model's `preprocessor_config.json`. The model itself computes what that describes."""

from typing import Any

from jaxtrain.data.dataset import SAMPLE_RATE
from jaxtrain.errors import UserError
from jaxtrain.hf.files import IMAGE_PROCESSOR
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.kernels.spectrogram import HOP, WINDOW


def feature_extractor(base: Pretrained) -> dict[str, Any]:
    """The settings that suit the model. Stored ones that differ from them are refused."""
    ours = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": base.settings["num_mel_bins"],
        "chunk_length": base.family.max_samples(base.settings) // SAMPLE_RATE,
        "sampling_rate": SAMPLE_RATE,
        "n_fft": WINDOW,
        "hop_length": HOP,
        "dither": 0.0,
        "padding_side": "right",
        "padding_value": 0.0,
    }
    # transformers 5 saves a whole processor's parts in one file.
    nested = base.files.optional_json("processor_config.json").get("feature_extractor")
    stored = nested or base.files.optional_json(IMAGE_PROCESSOR)
    for key in (key for key in ours if stored.get(key) not in (None, ours[key])):
        raise UserError(
            f"model.pretrained: the feature extractor of {base.name} has {key}: {stored[key]}, "
            f"and jaxtrain runs this model only with {ours[key]}. Choose another model, or a "
            "local copy with that setting."
        )
    # Older files hold the filters, which transformers computes again.
    return {key: stored[key] for key in stored if key != "mel_filters"} | ours
