"""Loading what prepares a model's audio or images."""

from typing import Any

from quantlab.support.files import user_path
from quantlab.support.quiet import silenced
from quantlab.support.trust import is_trusted
from quantlab.tasks.tokenizer import loading


def load_feature_extractor(name: str) -> Any:
    from transformers import AutoFeatureExtractor

    return _load(AutoFeatureExtractor, "a feature extractor", name)


def load_image_processor(name: str) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    # The other backend resizes a little differently, and only where torchvision is installed.
    return _load(AutoImageProcessor, "an image processor", name, backend="pil")


def class_names(name: str) -> list[str]:
    """A classifier's labels. Other models have none, and nor has a processor on its own."""
    from transformers import PreTrainedConfig

    with silenced():
        config, _ = PreTrainedConfig.get_config_dict(str(user_path(name)))
    if "Classification" not in str(config.get("architectures")):
        return []
    labels = config.get("id2label") or {}
    return [str(labels[key]) for key in sorted(labels, key=int)]


def _load(auto_class: Any, kind: str, name: str, **options: str) -> Any:
    with loading(kind, name, "preprocessor_config.json") as place:
        return auto_class.from_pretrained(place, trust_remote_code=is_trusted(), **options)
