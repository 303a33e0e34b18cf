"""configs/flowers_dinov2.yaml in PyTorch: python scripts/peers/flowers_dinov2.py FOLDER

FOLDER holds a folder of pictures for each class. The split is jaxtrain's. With 60 pictures to
score, luck moves the result by points, so the head trains from both libraries' random draws.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification, BitImageProcessorPil

from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.splits import choose_rows

MODEL, EPOCHS, BATCH, STD, SEEDS = "facebook/dinov2-small", 10, 32, 0.02, 30

files = sorted(Path(sys.argv[1]).glob("*/*.jpg"))
classes, numbers = np.unique([file.parent.name for file in files], return_inverse=True)
train, validation = map(torch.tensor, choose_rows(numbers, None, 0.2, 0))
labels, per_epoch = torch.tensor(numbers), math.ceil(len(train) / BATCH)

processor = BitImageProcessorPil.from_pretrained(MODEL)
model = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=0).eval()
with torch.no_grad():  # The backbone is frozen, so each picture goes through it once.
    pictures = (processor(Image.open(file), return_tensors="pt") for file in files)
    features = torch.cat([model(**picture).logits for picture in pictures])
shape, steps = (features.shape[1], len(classes)), EPOCHS * per_epoch


def jaxtrain_draws(seed: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The head's first weights, and each step's examples."""
    kernel = seeded(seed, "head/classifier/kernel", 0).uniform(-1, 1, shape) * math.sqrt(3) * STD
    order = ExampleOrder(len(train), BATCH, seed)
    return torch.tensor(kernel).float(), [train[order.at(step)] for step in range(steps)]


def pytorch_draws(seed: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    torch.manual_seed(seed)
    epochs = [train[torch.randperm(len(train))].split(BATCH) for _ in range(EPOCHS)]
    return STD * torch.randn(shape), [rows for epoch in epochs for rows in epoch]


def best_epoch(kernel: torch.Tensor, batches: list[torch.Tensor]) -> tuple[float, float]:
    """Its accuracy and loss."""
    kernel, bias = kernel.requires_grad_(), torch.zeros(len(classes), requires_grad=True)
    groups = [{"params": [kernel]}, {"params": [bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    loss, scores = torch.nn.CrossEntropyLoss(), []
    for step, rows in enumerate(batches, 1):
        optimizer.zero_grad()
        loss(features[rows] @ kernel + bias, labels[rows]).backward()
        torch.nn.utils.clip_grad_norm_([kernel, bias], 1.0)
        optimizer.step()
        schedule.step()
        if step % per_epoch == 0:
            logits, wanted = features[validation] @ kernel + bias, labels[validation]
            accuracy = (logits.argmax(1) == wanted).float().mean()
            scores.append((accuracy.item(), loss(logits, wanted).item()))
    return max(scores, key=lambda score: score[0])


for draws in (jaxtrain_draws, pytorch_draws):
    accuracies, losses = np.array([best_epoch(*draws(seed)) for seed in range(SEEDS)]).T
    print(
        f"{draws.__name__}: seed 0 has accuracy {accuracies[0]:.3f} and loss {losses[0]:.4f}; "
        f"{SEEDS} seeds have {accuracies.mean():.3f}, from {accuracies.min():.3f} to "
        f"{accuracies.max():.3f}"
    )
