"""Load what prepares a model's audio or images, and its other settings."""

from functools import partial
from typing import Any

import numpy as np

from quantlab.tasks.tokenizer import load

SOUND_INPUTS = ("input_values", "input_features")
"""What transformers calls a waveform, and a spectrogram."""

_FILE = "preprocessor_config.json"


def load_feature_extractor(name: str) -> Any:
    from transformers import AutoFeatureExtractor

    return load(AutoFeatureExtractor.from_pretrained, "a feature extractor", name, _FILE)


def load_image_processor(name: str) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    # The other backend resizes a little differently, and only where torchvision is installed.
    loader = partial(AutoImageProcessor.from_pretrained, backend="pil")
    return load(loader, "an image processor", name, _FILE)


def pixels_of(processor: Any, image: Any, **options: bool) -> np.ndarray:
    # timm's processor returns only torch's tensors.
    return processor(image, return_tensors="pt", **options)["pixel_values"].numpy()


def load_settings(name: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    return load(PreTrainedConfig.get_config_dict, "the settings", name, "config.json")[0]


def class_names(name: str) -> list[str]:
    """A classifier's labels. Other models have none, and nor has a processor on its own."""
    from transformers import AutoConfig

    config = load_settings(name)
    labels = config.get("id2label") or {}
    if "pretrained_cfg" in config:  # timm knows ImageNet's names, which its checkpoints leave out.
        labels = load(AutoConfig.from_pretrained, "the classes", name, "config.json").id2label
    elif "Classification" not in str(config.get("architectures")):
        return []
    return [str(labels[key]) for key in sorted(labels, key=int)]


def load_generation_config(name: str) -> Any:
    return load(_generation_config, "the decoding settings", name, "generation_config.json")


def decoder_start(name: str) -> int | None:
    """The token before a target: that of training, or else the one that `generate` would take."""
    if (start := load_settings(name).get("decoder_start_token_id")) is not None:
        return start
    decoding = load_generation_config(name)
    start = decoding.decoder_start_token_id
    return decoding.bos_token_id if start is None else start


def _generation_config(place: str, trust_remote_code: bool, **options: str) -> Any:
    from transformers import AutoConfig, GenerationConfig

    try:
        return GenerationConfig.from_pretrained(place, **options)
    except OSError:  # Older checkpoints keep these settings in config.json.
        config = AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code, **options)
        return GenerationConfig.from_model_config(config)
