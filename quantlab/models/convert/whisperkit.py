"""Convert Whisper to the three models that WhisperKit loads.

Tensors that the caller holds are [1, channels, 1, positions]. It writes each new key and value
into its caches, and does not clear them between windows of audio.
"""

from collections.abc import Sequence
from typing import Any

import coremltools as ct
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.mil.package import Package
from quantlab.mil.parts import Parts
from quantlab.models.convert.check import check_logits, discarded
from quantlab.models.convert.export import export
from quantlab.models.convert.log_mel import LogMel
from quantlab.models.convert.pretrained import Job
from quantlab.models.convert.whisper import (
    encoded,
    feed_forward,
    load_whisper,
    random_tokens,
    split_heads,
    weights_of,
)
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.support.quiet import silenced
from quantlab.tasks.preprocessors import load_feature_extractor
from quantlab.tasks.speech.encoder_decoder import EncoderDecoder

SLOTS = 224
"""The caller needs this many in each cache, and uses no more."""

_MEL_TOLERANCE = 0.005
"""Rounding the spectrogram to fp16 causes a tenth of this."""


class AudioEncoder(torch.nn.Module):
    outputs = ("encoder_output_embeds",)

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, melspectrogram_features: Tensor) -> Tensor:
        x = encoded(self.encoder, melspectrogram_features.flatten(2))
        return x.transpose(1, 2)[:, :, None]


class TextDecoder(torch.nn.Module):
    """`aligned` lists the layer and head of each cross-attention that follows the audio."""

    outputs = ("logits", "key_cache_updates", "value_cache_updates", "alignment_heads_weights")

    def __init__(self, whisper: Any, aligned: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.decoder, self.head, self.aligned = whisper.model.decoder, whisper.proj_out, aligned

    def forward(
        self,
        input_ids: Tensor,
        cache_length: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        kv_cache_update_mask: Tensor,
        encoder_output_embeds: Tensor,
        decoder_key_padding_mask: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        decoder, audio = self.decoder, encoder_output_embeds.flatten(2).transpose(1, 2)
        place = F.embedding(cache_length[None], decoder.embed_positions.weight)
        x = decoder.embed_tokens(input_ids[None]) + place
        write, mask = kv_cache_update_mask[:, None, None], decoder_key_padding_mask[:, None, None]
        keep, width = 1 - write, x.shape[-1]
        new_keys, new_values, heard = [], [], []
        for index, layer in enumerate(decoder.layers):
            own, cross = layer.self_attn, layer.encoder_attn
            normed = layer.self_attn_layer_norm(x)
            new_keys.append(own.k_proj(normed).view(1, width, 1, 1))
            new_values.append(own.v_proj(normed).view(1, width, 1, 1))
            keys, values = (
                (cache[:, index * width : (index + 1) * width] * keep + new[-1] * write)
                for cache, new in ((key_cache, new_keys), (value_cache, new_values))
            )
            shape = 1, own.num_heads, own.head_dim, -1
            x = x + _attend(own, normed, keys.view(shape), values.view(shape).mT, mask)[0]
            keys, values = (split_heads(cross, p(audio)) for p in (cross.k_proj, cross.v_proj))
            mixed, weights = _attend(cross, layer.encoder_attn_layer_norm(x), keys.mT, values)
            heard.append(weights)
            x = x + mixed
            x = x + feed_forward(layer, x)
        rows = torch.cat([heard[layer][:, head] for layer, head in self.aligned], 1)
        logits = self.head(decoder.layer_norm(x))
        return logits, torch.cat(new_keys, 1), torch.cat(new_values, 1), rows.mean(1)


def _attend(
    attention: Any, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The result and the weights. `keys` have their positions last, and `values` their width."""
    scores = split_heads(attention, attention.q_proj(x) * attention.scaling) @ keys
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return attention.out_proj((weights @ values).reshape(1, 1, -1)), weights


def convert_whisperkit(job: Job) -> None:
    """`job.out` becomes a folder of three packages."""
    whisper, name = load_whisper(job), job.source.name
    config, extractor = whisper.config, load_feature_extractor(str(job.source.folder))
    shape = 1, config.num_mel_bins, 1, 2 * config.max_source_positions
    if shape[1::2] != (extractor.feature_size, extractor.nb_max_frames):
        raise InputError(
            f"the preprocessor_config.json of {name} makes spectrograms that its encoder does not "
            "take; restore the model's own."
        )
    slots = min(SLOTS, config.max_target_positions)
    if slots < SLOTS:
        warn(f"{name} has {slots} positions, but WhisperKit needs {SLOTS}, so it cannot run this.")
    audio, tokens = _test_audio(extractor.n_samples), random_tokens(config)
    job.out.mkdir()

    def write(part: str, module: Any, *example: Tensor) -> Package:
        weights = weights_of(whisper, "encoder" if part == "AudioEncoder" else "decoder")
        types = [
            ct.TensorType(dtype=np.float16 if t.is_floating_point() else np.int32) for t in example
        ]
        program = export(module.eval(), *example)
        return job.write(program, module.outputs, weights, part, inputs=types)

    cache = 1, config.decoder_layers * config.d_model, 1, slots
    heard = 1, config.d_model, 1, config.max_source_positions
    step = [torch.zeros(1, dtype=torch.int32) for _ in range(2)]
    step += map(torch.zeros, (cache, cache, (1, slots), heard, (1, slots)))
    parts = {
        "MelSpectrogram": _write_spectrogram(job, extractor, audio),
        "AudioEncoder": write("AudioEncoder", AudioEncoder(whisper), torch.zeros(shape)),
        "TextDecoder": write("TextDecoder", TextDecoder(whisper, _aligned(whisper, name)), *step),
    }
    features = Model(parts["MelSpectrogram"], precision="fp16", device="cpu").predict(
        {"audio": audio}
    )[LogMel.outputs[0]][:, :, 0]
    own = extractor(audio, sampling_rate=extractor.sampling_rate)["input_features"]
    if not np.abs(features - own).max() <= _MEL_TOLERANCE:
        raise discarded(name, "makes other spectrograms than its feature extractor")

    def logits(precision: str) -> Tensor:
        network = EncoderDecoder(Model(Parts(parts), precision=precision, device="cpu"))
        return network.logits(tokens[0].numpy(), network.encode(audio))

    with silenced(), torch.inference_mode():
        expected = whisper(torch.tensor(own), decoder_input_ids=tokens, use_cache=False)
    check_logits(logits, expected.logits[0], name)


def _write_spectrogram(job: Job, extractor: Any, audio: np.ndarray) -> Package:
    """It computes in fp32, as the power of speech spans more than fp16's range."""
    program = export(LogMel(extractor), torch.from_numpy(audio))
    types = [ct.TensorType("audio", audio.shape, np.float32)]
    return job.write(program, LogMel.outputs, (), "MelSpectrogram", inputs=types, is_half=False)


def _test_audio(length: int) -> np.ndarray:
    """Noise that fades by 60 dB."""
    noise = np.random.default_rng(0).uniform(-1, 1, length)
    return (noise * np.geomspace(1, 1e-3, length)).astype(np.float32)


def _aligned(whisper: Any, name: str) -> list[list[int]]:
    """The model's alignment heads. OpenAI's default is every head of the later half of layers."""
    layers, heads = whisper.config.decoder_layers, whisper.config.decoder_attention_heads
    every = [[layer, head] for layer in range(layers) for head in range(heads)]
    own = [list(pair) for pair in getattr(whisper.generation_config, "alignment_heads", None) or ()]
    if own and all(pair in every for pair in own):
        return own
    warn(
        f"{name} has no `alignment_heads` in its generation_config.json that fit its decoder, so "
        "word timestamps will follow all heads of the later layers, and be less exact."
    )
    return every[layers // 2 * heads :]
