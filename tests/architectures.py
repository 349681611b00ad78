"""Tiny random models of many families, saved as Hugging Face folders."""

import json

import torch
import transformers
from encoder_models import WORDS

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
SIDE = 32

_BLOCK = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.1,
}
_WORDS = {"vocab_size": len(TOKENS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
TEXT = _BLOCK | _WORDS | {"max_position_embeddings": 48}
DECODER = TEXT | {"num_key_value_heads": 2}
VISION = _BLOCK | {"image_size": SIDE, "patch_size": 8}
HALVES = {"d_model": 32, "init_std": 0.1} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
BART = HALVES | _WORDS | {"max_position_embeddings": 48, "decoder_start_token_id": 3}
T5 = _WORDS | {
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 48,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
    "feed_forward_proj": "gated-gelu",
}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
TOWERS = {"text_config": TEXT | {"max_position_embeddings": 16}, "vision_config": VISION}


def save(folder, name, settings, processor=None):
    """Returns the model. Its weights are fp16 values, so that a conversion loses nothing of them.
    `processor` is the name of a feature extractor, or the settings of an image processor."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)))).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.05 * torch.randn_like(parameter))
            parameter.copy_(parameter.half())
    model.save_pretrained(folder)
    ids = {word: index for index, word in enumerate(TOKENS)}
    transformers.BertTokenizer(vocab=ids).save_pretrained(folder)
    if isinstance(processor, str):
        getattr(transformers, processor)().save_pretrained(folder)
    elif processor is not None:
        size = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": SIDE, "width": SIDE},
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(size | processor))
    return model
