import pytest

from jaxtrain.reporting.advice import advise
from tests.reporting.runs import train, validation

GPU = {"devices": {"platform": "gpu", "memory_limit": 15e9}, "seconds": {"train": 100}}
IDLE = {"system": {"accelerator_utilisation": 0.1}}


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ({}, None),
        (dict.fromkeys(["devices", "seconds", "system", "data", "plan"]), None),
        (GPU, None),
        (GPU | IDLE | {"seconds": {"train": 60, "data_wait": 40}}, "40% of training time"),
        (GPU | IDLE | {"seconds": {"train": 1, "data_wait": 1}}, None),
        (GPU | IDLE, "busy only 10%"),
        (GPU | {"system": {"accelerator_utilisation": 0.9}}, None),
        (GPU | {"plan": {"peak_bytes": 1e9}}, "1.0 GB of the device's 15.0 GB"),
        (GPU | {"plan": {"peak_bytes": 1e9}, "flops_utilisation": 0.5}, None),
        (GPU | {"plan": {"peak_bytes": 9e9}}, None),
        ({"data": {"truncated_share": 0.4}}, "40% of the training texts"),
        ({"data": {"truncated_share": 0.01}}, None),
        ({"devices": {"platform": "cpu"}, "system": {"unused_gpu": "Tesla T4"}}, "Tesla T4"),
    ],
)
def test_advice_needs_the_figures(summary, expected):
    assert [expected in line for line in advise(summary, [])] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("train_losses", "validation_losses", "overfits"),
    [
        ([1, 0.5, 0.3, 0.1], [1, 0.6, 0.7, 0.9], True),
        ([1, 0.5, 0.3, 0.1], [1, 0.6, 0.5, 0.9], False),
        ([1, 0.5, 0.3, 0.1], [1, 0.6, 0.61, 0.62], False),
        ([1, 0.5, 0.7, 0.9], [1, 0.6, 0.7, 0.9], False),
        ([1, 0.5, None, None], [1, 0.6, None, None], False),
    ],
)
def test_overfitting(train_losses, validation_losses, overfits):
    records = []
    for epoch, losses in enumerate(zip(train_losses, validation_losses, strict=True), start=1):
        records += [train(10 * epoch, losses[0]), validation(10 * epoch, losses[1])]
    assert ["after step 20," in line for line in advise({}, records)] == [True] * overfits
