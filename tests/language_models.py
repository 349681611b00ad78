"""Tiny random language models with a tokenizer, saved as the hub would hold them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

LENGTH = 32
VOCABULARY = 256

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2}

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES),
    "qwen3": lambda: transformers.Qwen3Config(**_GROUPED | {"tie_word_embeddings": False}),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_GROUPED, sliding_window=8, layer_types=["sliding_attention", "full_attention"]
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=64,
        n_layer=2,
        n_head=4,
        n_positions=64,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=0,
    ),
}


def save_model(folder, family, edit=None):
    """Weights are fp16 values, so that a conversion loses nothing of them."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]()).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.mul_(torch.randn_like(parameter).mul(0.4).exp())
                parameter.add_(0.05 * torch.randn_like(parameter))
        if edit:
            edit(model)
        for parameter in model.parameters():
            parameter.copy_(parameter.half())
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save_beginning(folder, template, chat_template=None):
    """The byte tokenizer, which adds the special tokens `^` and `~` where `template` has them."""
    backend = byte_tokenizer().backend_tokenizer
    marks = [(mark, backend.token_to_id(mark)) for mark in "^~"]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="^", eos_token="~", chat_template=chat_template
    ).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def load_source(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def random_text(seed, windows):
    """Text of exactly so many windows and a remainder, unlike that of any other seed."""
    letters = np.random.default_rng(seed).choice(list("etaoinshrdlu cmf ,."), windows * LENGTH + 5)
    return "".join(letters)


def windows_of(text):
    tokens = torch.tensor(byte_tokenizer()(text)["input_ids"])
    return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
