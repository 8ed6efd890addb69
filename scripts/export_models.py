"""Exports the test models that come from the Hugging Face hub, as NAME.onnx.

python scripts/export_models.py FOLDER [NAME ...]

It needs torch, torchvision, timm, transformers and onnx.
"""

import argparse
from pathlib import Path
from typing import NamedTuple


class Export(NamedTuple):
    repository: str
    outputs: list[str]
    transformers_class: str | None = None  # None for a model of timm's
    has_free_size: bool = False


EXPORTS = {
    "resnet18": Export("timm/resnet18.a1_in1k", ["logits"]),
    "resnet50": Export("timm/resnet50.a1_in1k", ["logits"]),
    "efficientnet_b0": Export("timm/efficientnet_b0.ra_in1k", ["logits"]),
    "vit": Export("google/vit-base-patch16-224", ["logits"], "AutoModelForImageClassification"),
    "detr": Export(
        "facebook/detr-resnet-50", ["logits", "pred_boxes"], "AutoModelForObjectDetection", True
    ),
    "dinov2_small": Export("facebook/dinov2-small", ["pooler_output"], "AutoModel"),
}


def loaded(export):
    import timm
    import torch

    if export.transformers_class is None:
        return timm.create_model(f"hf_hub:{export.repository}", pretrained=True)

    import transformers

    class ChosenOutputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            kind = getattr(transformers, export.transformers_class)
            self.model = kind.from_pretrained(export.repository, attn_implementation="eager")

        def forward(self, images):
            outputs = self.model(pixel_values=images)
            return tuple(outputs[name] for name in export.outputs)

    return ChosenOutputs()


def write(export, path):
    import torch

    torch.onnx.export(
        loaded(export).eval(),
        torch.zeros(1, 3, 224, 224),
        path,
        input_names=["images"],
        output_names=export.outputs,
        dynamic_axes={"images": {2: "height", 3: "width"}} if export.has_free_size else None,
        opset_version=17,
        dynamo=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPORTS)} (all)")
    given = parser.parse_args()
    if unknown := set(given.names) - set(EXPORTS):
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.names or EXPORTS:
        write(EXPORTS[name], given.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
