"""Loading what prepares a model's audio or images."""

from typing import Any

from quantlab.errors import InputError, first_line
from quantlab.files import user_path
from quantlab.quiet import silenced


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
    try:
        with silenced():
            return auto_class.from_pretrained(
                str(user_path(name)), trust_remote_code=False, **options
            )
    except Exception as error:  # transformers and the hub's client raise many kinds.
        raise InputError(
            f"cannot load {kind} from {name} ({first_line(error)}); set `tokenizer` or "
            "--tokenizer to a hub id, or a folder with a preprocessor_config.json."
        ) from error
