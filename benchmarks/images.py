"""An image model's float package beside transformers, on scikit-image's photographs.

python benchmarks/images.py [MODEL]
"""

import sys

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification

import quantlab
from quantlab.models.convert import open_model
from quantlab.tasks.data.images import read_images
from quantlab.tasks.data.source import DataSource


@torch.inference_mode()
def main(name: str = "facebook/dinov2-small") -> None:
    path = open_model(name, task="image").path
    models = {precision: quantlab.load(path, precision=precision) for precision in ("fp32", "fp16")}
    is_classifier = "logits" in models["fp32"].outputs
    peer = (AutoModelForImageClassification if is_classifier else AutoModel).from_pretrained(name)
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    cosines: dict[tuple[str, str], list[float]] = {}
    for picture in read_images(DataSource("skimage-photos"), "evaluation").samples:
        pixels = processor(picture.load()["image"], return_tensors="pt")["pixel_values"]
        expected = peer(pixel_values=pixels)
        for precision, model in models.items():
            for output, ours in model.predict({"pixel_values": pixels}).items():
                theirs = expected["pooler_output" if output == "embedding" else output]
                a, b = torch.from_numpy(ours).double().flatten(), theirs.double().flatten()
                cosines.setdefault((output, precision), []).append(a @ b / a.norm() / b.norm())
    for (output, precision), found in cosines.items():
        print(
            f"{output} in {precision}: cosine to transformers {np.mean(found):.7f}, "
            f"least {min(found):.7f}, on {len(found)} photographs"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
