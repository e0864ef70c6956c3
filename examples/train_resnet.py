"""An ordinary training script, on made-up images, to try `ridgeline profile` on."""

import argparse

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms

import ridgeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--accelerate", action="store_true")
    options = parser.parse_args()

    device, batch = ("cuda", 128) if torch.cuda.is_available() else ("cpu", 4)
    augment = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])
    data = torchvision.datasets.FakeData(100 * batch, (3, 160, 160), transform=augment)
    loader = DataLoader(data, batch, num_workers=options.workers, pin_memory=device == "cuda")
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    if options.accelerate:
        ridgeline.accelerate(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for images, labels in loader:
        images = images.to(device, memory_format=torch.channels_last, non_blocking=True) / 255
        labels = labels.to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


if __name__ == "__main__":
    main()
