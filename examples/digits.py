"""Trains a small CNN on scikit-learn's digits, compiles it, and runs its test set on the emulator.

python examples/digits.py [TARGET]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torch_ethosu

EPOCHS, BATCH, CALIBRATION_SAMPLES = 12, 64, 200


def digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then test images and labels."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(data.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    test, train = order[:360], order[360:]
    return images[train], labels[train], images[test], labels[test]


def train(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def load() -> tuple[nn.Module, tuple[Tensor], Tensor]:
    """For ``torch-ethosu compile digits``: the model, its example inputs and calibration data."""
    images, labels, _, _ = digits()
    return train(images, labels), (images[:1],), images[:CALIBRATION_SAMPLES]


def main(target: str = "ethos-u55-128") -> None:
    model, example, calibration = load()
    compiled = torch_ethosu.compile(model, example, target, calibration=calibration, progress=True)

    _, _, images, labels = digits()
    with torch.no_grad():
        scores = {"float": model(images), "NPU": torch.cat([compiled(x[None]) for x in images])}
    print(compiled.report(images), end="\n\n")
    for name, each in scores.items():
        correct = (each.argmax(1) == labels).float().mean()
        print(f"Top-1 on {len(labels)} test images, {name}: {correct:.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
