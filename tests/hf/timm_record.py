"""Tiny timm models, and a record of what timm makes of them.

timm needs torchvision, which the test environment's PyTorch cannot import. So most tests read the
record. Where timm is installed, `python -m tests.hf.timm_record` writes it anew.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.hf.pictures import pictures

RECORD = Path(__file__).with_suffix(".json")

_SMALL = {"channels": [8, 8, 8, 16], "layers": [1, 2, 1, 1]}
CASES = {  # Odd sides, for the pooling shortcut; and each way to frame a picture.
    "resnet18": (_SMALL, {"input_size": [3, 18, 18], "crop_pct": 0.95}),
    "resnext50d_32x4d": (
        {**_SMALL, "cardinality": 2, "base_width": 24, "stem_width": 4},
        {"input_size": [3, 18, 27], "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]},
    ),
    "resnet14t": (
        {**_SMALL, "stem_width": 8, "drop_path_rate": 0.3, "drop_rate": 0.1},
        {"input_size": [3, 20, 17], "crop_mode": "squash", "crop_pct": 0.8},
    ),
}


def write_config(folder, name, **changes):
    arguments, described = CASES.get(name, ({}, {}))
    config = {"architecture": name, "num_classes": 3, "model_args": arguments}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": described} | changes)
    )
    return folder


def write_model(folder, name, shapes):
    def values(tensor):
        noise = np.random.RandomState(zlib.crc32(tensor.encode())).normal(size=shapes[tensor])
        if tensor.endswith("num_batches_tracked"):
            return np.array(7)
        is_scale = noise.ndim == 1 and tensor.endswith(("weight", "running_var"))
        return np.float32(1 + 0.1 * noise if is_scale else noise / np.sqrt(noise[0].size + 9))

    save_file({n: values(n) for n in shapes}, write_config(folder, name) / "model.safetensors")
    return folder


def noise():
    return np.float32(np.random.RandomState(1).normal(size=(2, 18, 27, 3)))


def in_timm(folder):
    """The model, and `pictures()` as it wants them."""
    import timm
    import torch

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, torch.stack([transform(picture) for picture in pictures()])


def sample(pixels):
    """Five values from each picture."""
    return np.asarray(pixels).reshape(len(pixels), -1)[:, 7::199][:, :5]


def observe(folder, name):
    import timm
    import torch

    fresh = timm.create_model(f"local-dir:{write_config(folder, name)}")
    shapes = {tensor: list(values.shape) for tensor, values in fresh.state_dict().items()}
    model, pixels = in_timm(write_model(folder, name, shapes))
    blocks = (module for module in model.modules() if hasattr(module, "drop_path"))
    return {
        "timm": timm.__version__,
        "shapes": shapes,
        "logits": model(torch.tensor(noise().transpose(0, 3, 1, 2))).tolist(),
        "pixels": sample(pixels.permute(0, 2, 3, 1)).astype(float).round(4).tolist(),
        "drop_paths": [getattr(block.drop_path, "drop_prob", 0) for block in blocks],
    }


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        lines = [f'"{name}": {json.dumps(observe(Path(scratch), name))}' for name in CASES]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
