"""A plain PyTorch loop over tensors that are already on the device."""

from itertools import pairwise
from typing import Any

import numpy as np
import processes
import torch
from heat import Heat, arrays_by_stretch, host_peak_bytes, speeds
from torch import nn

# XLA does this too. Without it, an LSTM's vanishing gradients slow a CPU down several times.
torch.set_flush_denormal(True)
torch.backends.cudnn.benchmark = True


def unusable(heat: Heat) -> dict[str, str] | None:
    if heat["platform"] == "cpu" or (heat["platform"] == "gpu" and torch.cuda.is_available()):
        return None
    return {"skipped": f"this PyTorch cannot use the {heat['platform'].upper()}"}


def clock(heat: Heat) -> float:
    if heat["platform"] == "gpu":
        torch.cuda.synchronize()
    return processes.clock()


def peak_bytes(heat: Heat) -> int:
    return torch.cuda.max_memory_allocated() if heat["platform"] == "gpu" else host_peak_bytes()


def train(heat: Heat) -> dict[str, Any]:
    if reason := unusable(heat):
        return reason
    config, precision = heat["config"], heat["precision"]
    device = "cuda" if heat["platform"] == "gpu" else "cpu"
    batch_size, parts = config["training"]["batch_size"], arrays_by_stretch(heat)
    model = _build(config["model"], *parts[0]).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(
        model.parameters(), config["optimizer"]["learning_rate"], fused=True
    )
    scaler = torch.amp.GradScaler(device, enabled=precision == "float16")

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(x), y)

    if precision != "float32":
        loss_of = torch.autocast(device, getattr(torch, precision))(loss_of)

    spans = []
    for inputs, labels in parts:
        xs = _as_tensor(inputs, config["model"]["name"]).to(device).split(batch_size)
        ys = torch.from_numpy(labels).long().to(device).split(batch_size)
        began = clock(heat)
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            scaler.scale(loss_of(x, y)).backward()
            scaler.step(optimizer)
            scaler.update()
        spans.append((began, clock(heat)))
    seconds = [end - began for began, end in spans[1:]]
    return speeds(heat["stretch"] * batch_size, seconds) | {"peak_bytes": peak_bytes(heat)}


def _as_tensor(inputs: np.ndarray, model: str) -> torch.Tensor:
    tensor = torch.from_numpy(inputs)
    if model == "lstm":
        return tensor.long()
    if model == "mlp":
        return tensor.flatten(1) / 255
    return tensor.reshape(*inputs.shape[:3], -1).permute(0, 3, 1, 2) / 255


class _LastState(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[1][0][-1]


def _build(settings: dict[str, Any], inputs: np.ndarray, labels: np.ndarray) -> nn.Module:
    (width,), classes = settings["hidden"], int(labels.max()) + 1
    if settings["name"] == "lstm":
        return nn.Sequential(
            nn.Embedding(settings["vocabulary"], settings["embedding"]),
            _LastState(settings["embedding"], width, batch_first=True),
            nn.Linear(width, classes),
        )
    layers, features = [], inputs[0].size
    if settings["name"] == "cnn":
        channels = settings["channels"]
        for before, after in pairwise([1, *channels]):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(True)]
        layers.append(nn.Flatten())
        features = channels[-1] * (inputs.shape[1] >> len(channels)) ** 2
    return nn.Sequential(
        *layers, nn.Linear(features, width), nn.ReLU(True), nn.Linear(width, classes)
    )
