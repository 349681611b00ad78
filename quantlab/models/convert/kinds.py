"""Choose the converter for a Hugging Face model, from its settings and the task."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError
from quantlab.support.text_file import read_json, read_text_file
from quantlab.tasks import TASKS

_TEXT_KEYS = ("max_position_embeddings", "n_positions", "pad_token_id")
_WRITES_TEXT = "CausalLM|LMHeadModel|ForConditionalGeneration"


def architecture_of(config: Mapping[str, Any]) -> str:
    """The class that the checkpoint was saved from, if it says."""
    return str((config.get("architectures") or [""])[0])


def has_head(architecture: str) -> bool:
    return bool(re.search("For[A-Z]", architecture))


def choose_kind(model: str, folder: Path, task: str | None, is_task_implied: bool) -> str:
    config = read_json(folder / "config.json")
    if config.get("model_type") == "whisper" and "Classification" not in architecture_of(config):
        return "whisper"
    if "ForCTC" in str(config.get("architectures")):
        return "ctc"
    kind, wanted = _own_kind(config, folder), TASKS[task].converters if task else ()
    if not wanted or kind in wanted:
        return kind
    # Data never takes a head off a model. Images do choose the image tower of one such as CLIP.
    is_whole = has_head(architecture_of(config)) or config.get("is_encoder_decoder")
    if kind == "general" and is_task_implied and (is_whole or task != "image"):
        return kind
    if len(wanted) > 1:
        raise InputError(
            f"the {task} task converts only {' and '.join(wanted)} models, and {model} is not "
            "one; give such a model, or a Core ML package."
        )
    return wanted[0]


def _own_kind(config: Mapping[str, Any], folder: Path) -> str:
    name, stages = architecture_of(config), folder / "modules.json"
    takes_media = any(folder.glob("*processor_config.json"))
    classifies_text = name.endswith("ForSequenceClassification") and not takes_media
    # sentence-transformers saves a reranker with stages too, but they pool nothing.
    if stages.is_file() and (not classifies_text or "Pooling" in read_text_file(stages)):
        return "embedding"
    if classifies_text:
        return "text-classification"
    sees = "ForImageClassification" in name or "num_channels" in config or is_timm(config)
    # A vocabulary alone does not mean text: that of BEiT holds the patches of its pretraining.
    has_tokens = "CausalLM" in name or any(config.get(key) is not None for key in _TEXT_KEYS)
    if sees and not ("vocab_size" in config and has_tokens):
        return "general" if has_head(name) and "ForImageClassification" not in name else "image"
    if config.get("is_encoder_decoder") and "CausalLM" not in name:
        writes = re.search(f"{_WRITES_TEXT}|MTModel|^EncoderDecoderModel", name)
        return "text-to-text" if writes and not takes_media else "general"
    if not name or re.search(_WRITES_TEXT, name):
        return "causal-lm"
    return "general" if has_head(name) or not _is_decoder(config) else "causal-lm"


def is_timm(config: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper"


def _is_decoder(config: Mapping[str, Any]) -> bool:
    """Whether a class with no head, such as `GPT2Model`, is a language model but for that."""
    from transformers.models.auto import modeling_auto as auto

    kind = config.get("model_type")
    is_encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    is_known = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder
    return is_known or "AutoModelForCausalLM" in (config.get("auto_map") or ())
