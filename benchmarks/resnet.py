"""ResNet-50 at batch 256 on a folder of JPEGs, as such scripts are usually written."""

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


def loader(folder: str, *steps: object, shuffle: bool) -> DataLoader:
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = datasets.ImageFolder(
        folder, transforms.Compose([*steps, transforms.ToTensor(), normalise])
    )
    return DataLoader(images, 256, shuffle=shuffle, num_workers=4, pin_memory=True)


def main() -> None:
    crop, flip = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    training = loader("classes/train", crop, flip, shuffle=True)
    held_out = loader(
        "classes/val", transforms.Resize(256), transforms.CenterCrop(224), shuffle=False
    )
    model = models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    scaler = torch.amp.GradScaler()
    for epoch in range(90):
        model.train()
        for images, labels in training:
            with torch.autocast("cuda"):
                loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        schedule.step()
        model.eval()
        right = 0
        with torch.no_grad():
            for images, labels in held_out:
                right += (model(images.cuda()).argmax(1) == labels.cuda()).sum().item()
        print(epoch, right / len(held_out.dataset))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


if __name__ == "__main__":
    main()
