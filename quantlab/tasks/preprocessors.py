"""Load what prepares a model's audio or images."""

from functools import partial
from typing import Any

from quantlab.tasks.tokenizer import load

_FILE = "preprocessor_config.json"


def load_feature_extractor(name: str) -> Any:
    from transformers import AutoFeatureExtractor

    return load(AutoFeatureExtractor.from_pretrained, "a feature extractor", name, _FILE)


def load_image_processor(name: str) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    # The other backend resizes a little differently, and only where torchvision is installed.
    loader = partial(AutoImageProcessor.from_pretrained, backend="pil")
    return load(loader, "an image processor", name, _FILE)


def class_names(name: str) -> list[str]:
    """A classifier's labels. Other models have none, and nor has a processor on its own."""
    from transformers import PreTrainedConfig

    config, _ = load(PreTrainedConfig.get_config_dict, "the classes", name, "config.json")
    if "Classification" not in str(config.get("architectures")):
        return []
    labels = config.get("id2label") or {}
    return [str(labels[key]) for key in sorted(labels, key=int)]
