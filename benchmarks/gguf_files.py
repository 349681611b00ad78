"""Write a Llama model as GGUF, and read a quantized GGUF's weights back into its float package."""

import json
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import transformers
from safetensors import safe_open

from quantlab.mil.package import Package
from quantlab.mil.write import Replacement, StoredConstant, write_package
from quantlab.weights.sites import Site, survey

_LEAST_COSINE = 0.7
"""A weight that is matched with the wrong tensor, or has its rows out of order, is far below."""


def write_gguf(folder: Path, out: Path, splitting: str) -> None:
    """In fp16. `splitting` is llama.cpp's name for how the BPE tokenizer splits text into words."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{folder} is not a Llama model with plain rotary positions.")
    writer = gguf.GGUFWriter(out, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    _add_tokenizer(writer, folder, splitting)
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).float().numpy()
                values = _interleaved(name, values, (2, config.head_dim // 2))
                kind = np.float16 if values.ndim == 2 else np.float32
                writer.add_tensor(_gguf_name(name, config), values.astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bits_per_weight(file: Path) -> float:
    tensors = gguf.GGUFReader(file).tensors
    return 8 * sum(int(t.n_bytes) for t in tensors) / sum(int(t.n_elements) for t in tensors)


def decode_into(source: Package, folder: Path, file: Path, out: Path) -> None:
    """Write the float package of the model in `folder`, with the file's weights decoded to fp16."""
    config = transformers.AutoConfig.from_pretrained(folder)
    sites = {site.name: site for site in survey(source).sites}
    tensors = {t.name: t for t in gguf.GGUFReader(file).tensors if len(t.shape) == 2}

    def stored(name: str, site: Site, tensor: gguf.ReaderTensor) -> StoredConstant:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        values = _interleaved(name, values, (config.head_dim // 2, 2)).astype(np.float32)
        ours = site.values().astype(np.float32)
        if np.vdot(values, ours) < _LEAST_COSINE * np.linalg.norm(values) * np.linalg.norm(ours):
            raise SystemExit(f"{tensor.name} of {file} is not the weight {site.name}.")
        return StoredConstant("const", {"val": (values.astype(np.float16), site.dtype)})

    replacements = []
    for shard in folder.glob("model*.safetensors"):
        for name in safe_open(shard, "pt").keys():  # noqa: SIM118
            if (tensor := tensors.pop(_gguf_name(name, config), None)) is not None:
                site = sites[name.replace(".", "_")]
                replacements.append(Replacement(site.ops, partial(stored, name, site, tensor)))
    if tensors:
        raise SystemExit(f"{file} has the tensor {min(tensors)}, which the model lacks.")
    write_package(source, out, replacements)


def _gguf_name(name: str, config: transformers.PreTrainedConfig) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def _interleaved(name: str, values: np.ndarray, head: tuple[int, int]) -> np.ndarray:
    """transformers rotates a head's two halves against each other, and llama.cpp its neighbouring
    rows. Going either way transposes each head's rows, seen as the shape `head`."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return values
    return values.reshape(-1, *head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, splitting: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    added, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(
        [kinds.CONTROL if i in added else kinds.NORMAL for i in range(len(tokenizer))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
