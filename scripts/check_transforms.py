"""Runs a real torchvision Compose and DETR's real Hugging Face processor as transforms.

python scripts/check_transforms.py PHOTOS

It needs torch, torchvision and transformers, and no network. The tensors in each set must equal
those that the library makes by itself.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

import calibprep as cp
from calibprep import feeders

photos = Path(sys.argv[1])
compose = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
processor = transformers.DetrImageProcessor(
    size={"max_height": 512, "max_width": 512}, pad_size={"height": 512, "width": 512}
)


def detr(image):
    return processor(image, return_tensors="pt")


def check(folder, transform, feed_of):
    result = cp.build(photos, folder, transform, count=32)
    names = [i["source"] for i in json.loads(Path(folder, "manifest.json").read_text())["images"]]
    stream = cp.BatchStream(folder)
    for name, feed in zip(names, feeders.feed_dicts(stream, "pixel_values"), strict=True):
        theirs = feed_of(Image.open(photos / name).convert("RGB"))
        assert feed.keys() == theirs.keys()
        for key, array in feed.items():
            assert array.dtype == theirs[key].numpy().dtype and np.array_equal(array, theirs[key])
    assert result.warnings == cp.validate(folder).problems == []
    print(f"{len(stream)} samples of {stream.shape} are equal.")


with tempfile.TemporaryDirectory() as work:
    print("torchvision", torchvision.__version__, "and transformers", transformers.__version__)
    check(f"{work}/compose", compose, lambda image: {"pixel_values": compose(image)[None]})
    check(f"{work}/detr", detr, detr)
    training = transforms.Compose([transforms.RandomHorizontalFlip(), compose])
    torch.manual_seed(0)
    (noticed,) = cp.build(photos, f"{work}/training", training, count=32).warnings
    print(noticed)
