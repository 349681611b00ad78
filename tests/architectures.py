"""Tiny random models of many families, saved as Hugging Face folders.

Run as a script, this converts them all and prints the table of docs/tested-models.md.
"""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from encoder_models import WORDS

from quantlab.models.convert import open_model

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
SOUND = "Wav2Vec2FeatureExtractor"

_MIXTURE = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_STAGES = RESNET | {"hidden_sizes": [16] * 4, "depths": [1] * 4}
_LARGER = {"size": {"height": 64, "width": 64}}
_KEEPS_PROPORTIONS = {
    "image_processor_type": "DetrImageProcessor",
    "size": {"shortest_edge": SIDE, "longest_edge": 48},
}


@dataclass(frozen=True)
class Architecture:
    """One that `is_extra` is converted only on request, to keep the tests short."""

    family: str
    settings: dict
    processor: str | dict | None = None
    length: int | None = None
    is_extra: bool = False


def _extra(family, settings, processor=None, length=None):
    return Architecture(family, settings, processor, length, is_extra=True)


ARCHITECTURES = {
    "DistilBertForSequenceClassification": Architecture(
        "Text classifier", TEXT | {"hidden_dim": 48}
    ),
    "DebertaV2ForSequenceClassification": _extra(
        "Text classifier",
        TEXT
        | {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
        | {"pooler_hidden_size": 32},
    ),
    "ModernBertForSequenceClassification": _extra(
        "Text classifier", TEXT | {"num_hidden_layers": 2, "local_attention": 8}
    ),
    "Qwen3ForSequenceClassification": _extra("Text classifier", DECODER | {"head_dim": 16}),
    "BartForSequenceClassification": Architecture("Text classifier", BART, length=16),
    "RobertaForTokenClassification": Architecture(
        "Token classifier", TEXT | {"type_vocab_size": 1}, length=16
    ),
    "BertForQuestionAnswering": Architecture("Question answering", TEXT),
    "BertForMaskedLM": _extra("Masked language model", TEXT),
    "T5ForConditionalGeneration": Architecture("Encoder-decoder", T5),
    "BartForConditionalGeneration": Architecture("Encoder-decoder", BART, length=16),
    "MarianMTModel": Architecture(
        "Encoder-decoder", BART | {"decoder_vocab_size": len(TOKENS)}, length=16
    ),
    "MoonshineForConditionalGeneration": Architecture(
        "Encoder-decoder",
        _WORDS
        | {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 48}
        | {f"{half}_num_hidden_layers": 1 for half in ("encoder", "decoder")}
        | {f"{half}_num_attention_heads": 2 for half in ("encoder", "decoder")}
        | {"initializer_range": 0.1, "decoder_start_token_id": 2},
        SOUND,
        length=8000,
    ),
    "Wav2Vec2ForSequenceClassification": _extra(
        "Audio classifier",
        TEXT
        | {"conv_dim": [16] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        SOUND,
    ),
    "MixtralForCausalLM": Architecture(
        "Mixture of experts",
        _MIXTURE | {"num_local_experts": 40, "hidden_size": 64, "intermediate_size": 64},
        length=16,
    ),
    "Qwen2MoeForCausalLM": _extra(
        "Mixture of experts",
        _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        length=16,
    ),
    "GptOssForCausalLM": _extra(
        "Mixture of experts",
        _MIXTURE | {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},
        length=16,
    ),
    "DeepseekV3ForCausalLM": _extra(
        "Mixture of experts",
        _MIXTURE
        | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
        | {"kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
        length=16,
    ),
    "PhiForCausalLM": Architecture("Partial rotary", DECODER, length=16),
    "Lfm2ForCausalLM": Architecture("Hybrid decoder", DECODER | _HYBRID, length=16),
    "GraniteMoeHybridForCausalLM": _extra(
        "Hybrid decoder",
        DECODER
        | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "num_local_experts": 2}
        | {"mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
        | {"shared_intermediate_size": 32},
        length=16,
    ),
    "CLIPModel": Architecture("Two towers", TOWERS | {"projection_dim": 16}, {}),
    "SiglipModel": Architecture("Two towers", TOWERS, {}),
    "DetrForObjectDetection": Architecture(
        "Detection",
        HALVES
        | {
            "backbone_config": RESNET | {"out_indices": [1]},
            "encoder_ffn_dim": 128,
            "num_queries": 5,
        },
        _KEEPS_PROPORTIONS,
    ),
    "YolosForObjectDetection": _extra(
        "Detection", VISION | {"image_size": [48, 64], "num_detection_tokens": 5}, {}
    ),
    "RTDetrForObjectDetection": _extra(
        "Detection",
        HALVES
        | {"backbone_config": _STAGES | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]}}
        | {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
        | {"encoder_hidden_dim": 32, "num_queries": 5, "initializer_range": 0.1},
        _LARGER,
    ),
    "DepthAnythingForDepthEstimation": Architecture(
        "Depth",
        {
            "backbone_config": VISION
            | {"model_type": "dinov2", "image_size": 48, "reshape_hidden_states": False}
            | {"out_indices": [1]},
        }
        | {"patch_size": 8, "reassemble_hidden_size": 32, "reassemble_factors": [2]}
        | {"neck_hidden_sizes": [8], "fusion_hidden_size": 16, "head_hidden_size": 32}
        | {"initializer_range": 0.3},
        {},
    ),
    "SegformerForSemanticSegmentation": Architecture(
        "Segmentation",
        {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [2], "hidden_sizes": [32]}
        | {"patch_sizes": [7], "strides": [4], "num_attention_heads": [2], "mlp_ratios": [2]}
        | {"decoder_hidden_size": 32, "num_labels": 5, "initializer_range": 0.1},
        {},
    ),
    "Mask2FormerForUniversalSegmentation": _extra(
        "Segmentation",
        {"backbone_config": _STAGES | {"out_indices": [1, 2, 3, 4]}, "num_queries": 5}
        | dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 32)
        | {"encoder_feedforward_dim": 32, "dim_feedforward": 32, "num_attention_heads": 2}
        | {"encoder_layers": 1, "decoder_layers": 2},
        _LARGER,
    ),
}


def save(folder, name, settings, processor=None, edit=None):
    """Returns the model. Its weights are fp16 values, so that a conversion loses nothing of them.
    `processor` is the name of a feature extractor, or the settings of an image processor."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)))).eval()
    with torch.no_grad():
        if edit:
            edit(model)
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


@cache
def converted(root, name):
    """The model, its folder and its package. All tests of a process share them."""
    own, folder = ARCHITECTURES[name], root / "architectures" / name
    model = save(folder, name, own.settings, own.processor)
    return model, folder, open_model(str(folder), length=own.length)


def table_row(name, package):
    function = package.functions[0]
    names = (", ".join(f"`{n}`" for n in own) for own in (function.inputs, function.block.outputs))
    own, task = ARCHITECTURES[name], package.metadata["quantlab.task"]
    cells = own.family, f"`{name}`" + " †" * own.is_extra, f"`{task}`", *names
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for class_name in ARCHITECTURES:
            print(table_row(class_name, converted(Path(scratch), class_name)[2]), flush=True)
