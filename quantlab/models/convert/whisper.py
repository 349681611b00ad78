"""Convert Whisper to an encoder and a decoder that takes one token a call.

The encoder also makes every decoder layer's cross-attention keys and values, so that a device
computes them once per utterance. The decoder returns only its new slot of each cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperForConditionalGeneration

from quantlab.mil.package import Package
from quantlab.mil.parts import Parts
from quantlab.models.convert.check import check_logits
from quantlab.models.convert.export import Parameters, export
from quantlab.models.convert.layouts import MASKED
from quantlab.models.convert.pretrained import Job
from quantlab.runtime.model import Model
from quantlab.support.quiet import silenced
from quantlab.tasks.speech.encoder_decoder import EncoderDecoder

_CHECKED_TOKENS = 16


def split_heads(attention: Any, x: Tensor) -> Tensor:
    """[1, positions, width] as [1, heads, positions, width / heads]"""
    return x.view(1, -1, attention.num_heads, attention.head_dim).transpose(1, 2)


def _keys_and_values(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    return split_heads(attention, attention.k_proj(x)), split_heads(attention, attention.v_proj(x))


def _attend(
    attention: Any, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> Tensor:
    """transformers scales the query itself, which would rule out the fused op."""
    query = split_heads(attention, attention.q_proj(x))
    mixed = F.scaled_dot_product_attention(query, keys, values, mask)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


def feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))


def encoded(encoder: Any, features: Tensor) -> Tensor:
    """[1, mels, frames] to [1, frames / 2, width]"""
    x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features))))
    x = x.transpose(1, 2) + encoder.embed_positions.weight
    for layer in encoder.layers:
        normed = layer.self_attn_layer_norm(x)
        x = x + _attend(layer.self_attn, normed, *_keys_and_values(layer.self_attn, normed))
        x = x + feed_forward(layer, x)
    return encoder.layer_norm(x)


class Encoder(torch.nn.Module):
    """A log-mel spectrogram to keys and values, each [layers, 1, heads, frames / 2, width]."""

    outputs = ("cross_keys", "cross_values")

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder
        layers = whisper.model.decoder.layers
        self.cross = torch.nn.ModuleList(layer.encoder_attn for layer in layers)

    def forward(self, input_features: Tensor) -> tuple[Tensor, Tensor]:
        x = encoded(self.encoder, input_features)
        keys, values = zip(*(_keys_and_values(cross, x) for cross in self.cross), strict=True)
        return torch.stack(keys), torch.stack(values)


class Decoder(torch.nn.Module):
    """The caches are [layers, 1, heads, length, width]; the caller writes the new slots."""

    outputs = ("logits", "new_keys", "new_values")
    slots: Tensor

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.decoder = whisper.model.decoder
        self.head = whisper.proj_out
        length = whisper.config.max_target_positions
        self.register_buffer("slots", torch.arange(length, dtype=torch.int32))

    def forward(
        self,
        input_ids: Tensor,
        position: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        cross_keys: Tensor,
        cross_values: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        decoder = self.decoder
        is_new = (self.slots == position).view(1, 1, -1, 1)
        mask = torch.where(self.slots <= position, 0.0, MASKED).view(1, 1, 1, -1)
        place = F.embedding(position.view(1, 1), decoder.embed_positions.weight)
        x = decoder.embed_tokens(input_ids) + place
        new_keys, new_values = [], []
        for index, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(x)
            key, value = _keys_and_values(layer.self_attn, normed)
            new_keys.append(key)
            new_values.append(value)
            keys = torch.where(is_new, key, key_cache[index])
            values = torch.where(is_new, value, value_cache[index])
            x = x + _attend(layer.self_attn, normed, keys, values, mask)
            normed = layer.encoder_attn_layer_norm(x)
            x = x + _attend(layer.encoder_attn, normed, cross_keys[index], cross_values[index])
            x = x + feed_forward(layer, x)
        return self.head(decoder.layer_norm(x)), torch.stack(new_keys), torch.stack(new_values)


def load_whisper(job: Job) -> Any:
    return job.load(WhisperForConditionalGeneration, "Whisper model")


def random_tokens(config: Any) -> Tensor:
    count = min(_CHECKED_TOKENS, config.max_target_positions)
    return torch.randint(config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def weights_of(whisper: Any, part: str) -> Parameters:
    """Site names already start with the name of their part."""
    return [
        (key.removeprefix("model.").removeprefix(f"{part}."), parameter)
        for key, parameter in whisper.named_parameters()
    ]


def convert_whisper(job: Job) -> None:
    """`job.out` becomes a folder of two packages."""
    whisper = load_whisper(job)
    config = whisper.config
    generator = torch.Generator().manual_seed(0)
    shape = 1, config.num_mel_bins, 2 * config.max_source_positions
    features = torch.randn(shape, generator=generator).mul(0.5).half().float()
    tokens = random_tokens(config)

    def stacks(length: int) -> list[Tensor]:
        heads = config.decoder_attention_heads
        size = config.decoder_layers, 1, heads, length, config.d_model // heads
        return [torch.zeros(size), torch.zeros(size)]

    step = [torch.zeros(size, dtype=torch.int32) for size in ((1, 1), (1,))]
    step += stacks(config.max_target_positions) + stacks(config.max_source_positions)
    job.out.mkdir()

    def write(name: str, module: Encoder | Decoder, *example: Tensor) -> Package:
        weights = weights_of(whisper, name)
        return job.write(export(module.eval(), *example), module.outputs, weights, name)

    parts = {
        "encoder": write("encoder", Encoder(whisper), features),
        "decoder": write("decoder", Decoder(whisper), *step),
    }

    def logits(precision: str) -> Tensor:
        network = EncoderDecoder(Model(Parts(parts), precision=precision, device="cpu"))
        return network.logits(tokens[0].numpy(), network.encode(features.numpy()))

    with silenced(), torch.inference_mode():
        expected = whisper(input_features=features, decoder_input_ids=tokens, use_cache=False)
    check_logits(logits, expected.logits[0], job.source.name)
