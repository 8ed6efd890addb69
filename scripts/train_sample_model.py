"""Trains sample_data/model.onnx, a toy detector for the drawn scenes. It needs torch and onnx.

Its output has YOLOv8's form: a column for each cell, with a box in pixels and the class scores.
"""

import numpy as np
import onnx
import torch
from draw_sample_data import ROOT, SIZES, THINGS, scene
from PIL import Image, ImageOps
from torch import nn

SIDE = 160
STRIDES = (16, 32)
LARGE = 56  # pixels, from which a thing belongs to the coarser grid
SEEDS = range(1000, 5000)  # none of which drew an image of sample_data
STEPS, BATCH = 3600, 24


def grid(stride):
    """Each cell's centre and stride, in pixels."""
    rows, columns = np.divmod(np.arange((SIDE // stride) ** 2), SIDE // stride)
    return np.stack([columns + 0.5, rows + 0.5, np.ones(len(rows))]) * stride


CELLS = torch.from_numpy(np.hstack([grid(stride) for stride in STRIDES])).float()
CENTRES, CELL_SIZES = CELLS[:2], CELLS[2]


def layer(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        halving = [layer(3, 8, 2), layer(8, 12, 2), layer(12, 16, 2), layer(16, 20, 2)]
        self.fine = nn.Sequential(*halving, layer(20, 20), layer(20, 20))
        self.coarse = nn.Sequential(layer(20, 16, 2), layer(16, 16))
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 + len(THINGS), 1) for width in (20, 16))
        for head in self.heads:
            nn.init.constant_(head.bias[4:], -4)  # most cells are background

    def boxes_and_logits(self, images):
        fine = self.fine(images)
        maps = [self.heads[0](fine), self.heads[1](self.coarse(fine))]
        table = torch.cat([each.flatten(2) for each in maps], dim=2)
        centres = CENTRES + table[:, :2] * CELL_SIZES
        sizes = table[:, 2:4].sigmoid() * (6 * CELL_SIZES)
        return torch.cat([centres, sizes], dim=1), table[:, 4:]

    def forward(self, images):
        boxes, logits = self.boxes_and_logits(images)
        return torch.cat([boxes, logits.sigmoid()], dim=1)


def example(seed):
    """A letterboxed scene, and the box and class that each cell should give."""
    width, height = (side // 2 for side in SIZES[seed % len(SIZES)])  # half size draws quickly
    image, things = scene(seed, width, height)
    canvas = ImageOps.pad(image, (SIDE, SIDE), Image.Resampling.BILINEAR, (114, 114, 114))
    zoom = SIDE / max(width, height)
    margins = (SIDE - torch.tensor([width, height]) * zoom) / 2
    target = torch.zeros(4 + len(THINGS), len(CELL_SIZES))
    for category, (x, y, size, _) in things:
        centre, size = (torch.tensor([x, y]) + size / 2) * zoom + margins, size * zoom
        stride = STRIDES[size >= LARGE]
        distances = (CENTRES - centre[:, None]).abs().amax(dim=0)
        cells = (distances <= max(stride * 0.6, size / 3)) & (stride == CELL_SIZES)
        wanted = torch.tensor([*centre, size, size, *np.eye(len(THINGS))[category - 1]])
        target[:, cells] = wanted.float()[:, None]
    return torch.from_numpy(np.array(canvas)), target


def loss_of(boxes, logits, targets):
    has_thing = targets[:, 2] > 0
    misses = (boxes - targets[:, :4]).abs().sum(dim=1)[has_thing] / targets[:, 2][has_thing]
    doubts = nn.functional.binary_cross_entropy_with_logits(logits, targets[:, 4:], reduction="sum")
    return (3 * misses.sum() + doubts) / has_thing.sum()


def train():
    torch.manual_seed(0)
    pixels, targets = map(torch.stack, zip(*map(example, SEEDS), strict=True))
    model = Detector()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=STEPS)
    for step in range(STEPS):
        chosen = torch.randint(len(pixels), (BATCH,))
        images = pixels[chosen].permute(0, 3, 1, 2) / 255
        loss = loss_of(*model.boxes_and_logits(images), targets[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"Step {step} of {STEPS}: the loss is {loss.item():.3f}.", flush=True)
    return model.eval()


def export(model, path):
    names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(
        model, torch.zeros(1, 3, SIDE, SIDE), path, opset_version=17, dynamo=False, **names
    )
    proto = onnx.load(path)
    classes = {number: thing.__name__ for number, thing in enumerate(THINGS)}
    onnx.helper.set_model_props(proto, {"task": "detect", "names": str(classes)})
    onnx.save(proto, path)


if __name__ == "__main__":
    export(train(), ROOT / "model.onnx")
