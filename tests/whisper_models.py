"""A tiny random Whisper that hears one second at a time, its decoder as others export it, and
audio to give it."""

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
import transformers
from language_models import byte_tokenizer

RATE, LENGTH, WIDTH, HEADS, LAYERS, FRAMES = 16_000, 20, 64, 2, 2, 50
SPECIALS = ("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps")
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(256, 263)
SUPPRESSED = [*range(64), *range(90, 220), *range(221, 256), *range(START, NO_TIMESTAMPS + 1)]
"""All but the letters, the space and the end, which an untrained model would seldom pick."""


def save_whisper(folder, positions=LENGTH, **generation):
    torch.manual_seed(0)
    ids = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END}
    ids["decoder_start_token_id"] = START
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        **ids,
        vocab_size=NO_TIMESTAMPS + 1,
        num_mel_bins=16,
        d_model=WIDTH,
        max_source_positions=FRAMES,
        max_target_positions=positions,
        init_std=0.25,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            noise = 0.05 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
            parameter.copy_((parameter + noise).half())
        model.proj_out.weight[END] = (0.4 * torch.randn(WIDTH)).half()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        **generation,
        max_length=positions,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=SUPPRESSED,
        begin_suppress_tokens=[*range(64, 80), END],
    )
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{s}|>" for s in SPECIALS]})
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(folder)
    (folder / "normalizer.json").write_text("{}")
    return folder


def load_whisper(folder):
    return transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()


def spectrogram(folder, file):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    audio = soundfile.read(file, dtype="float32")[0]
    return extractor(audio, sampling_rate=RATE, return_tensors="pt").input_features.half().float()


def save_speech(folder, seed, seconds, transcript="some words here"):
    """Bursts of tones, with a `metadata.csv` unless there is no transcript."""
    folder.mkdir()
    generator, rows = np.random.default_rng(seed), ["file_name,text"]
    for index, length in enumerate(seconds):
        count = int(length * RATE)
        pitch, level = (np.repeat(generator.random(count // 800 + 1), 800)[:count] for _ in "ab")
        soundfile.write(folder / f"{index}.wav", level * np.sin(3 * np.cumsum(pitch**2)), RATE)
        rows.append(f"{index}.wav,{transcript}")
    if transcript:
        (folder / "metadata.csv").write_text("\n".join(rows))
    return folder


class ChannelsFirstEncoder(torch.nn.Module):
    """As WhisperKit lays it out: [1, channels, 1, frames] in and out."""

    def __init__(self, whisper):
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, melspectrogram_features):
        hidden = self.encoder(melspectrogram_features[:, :, 0]).last_hidden_state
        return {"encoder_output_embeds": hidden.transpose(1, 2)[:, :, None]}


class ChannelsFirstDecoder(torch.nn.Module):
    """As WhisperKit drives it: masks from the caller, and only the new slots as outputs."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder = whisper.model.decoder

    @staticmethod
    def example():
        number, cache = torch.zeros(1, dtype=torch.int32), torch.randn(1, LAYERS * WIDTH, 1, LENGTH)
        return {
            "input_ids": number,
            "cache_length": number.clone(),
            "key_cache": cache,
            "value_cache": cache.clone(),
            "kv_cache_update_mask": torch.eye(1, LENGTH),
            "encoder_output_embeds": torch.randn(1, WIDTH, 1, FRAMES),
            "decoder_key_padding_mask": torch.zeros(1, LENGTH),
        }

    def forward(
        self,
        input_ids,
        cache_length,
        key_cache,
        value_cache,
        kv_cache_update_mask,
        encoder_output_embeds,
        decoder_key_padding_mask,
    ):
        def dense(linear, x):
            return F.conv2d(x, linear.weight[:, :, None, None], linear.bias)

        def normed(norm, x):
            return norm(x.transpose(1, 3)).transpose(1, 3)

        def attend(attention, x, keys, values, mask=None):
            q, k, v = (
                t.view(1, HEADS, WIDTH // HEADS, -1)
                for t in (dense(attention.q_proj, x), keys, values)
            )
            scores = (q * attention.scaling).mT @ k
            weights = (scores if mask is None else scores + mask).softmax(-1)
            return dense(attention.out_proj, (v @ weights.mT).view(1, WIDTH, 1, 1))

        decoder, audio, new = self.decoder, encoder_output_embeds, []
        write, mask = kv_cache_update_mask[:, None, None], decoder_key_padding_mask[:, None, None]
        place = F.embedding(cache_length, decoder.embed_positions.weight)
        x = (decoder.embed_tokens(input_ids) + place)[:, :, None, None]
        caches = zip(key_cache.split(WIDTH, 1), value_cache.split(WIDTH, 1), strict=True)
        for layer, old in zip(decoder.layers, caches, strict=True):
            own, cross = layer.self_attn, layer.encoder_attn
            h = normed(layer.self_attn_layer_norm, x)
            new.append([dense(own.k_proj, h), dense(own.v_proj, h)])
            written = (a * (1 - write) + b * write for a, b in zip(old, new[-1], strict=True))
            x = x + attend(own, h, *written, mask)
            h = normed(layer.encoder_attn_layer_norm, x)
            x = x + attend(cross, h, dense(cross.k_proj, audio), dense(cross.v_proj, audio))
            x = x + dense(layer.fc2, F.gelu(dense(layer.fc1, normed(layer.final_layer_norm, x))))
        keys, values = (torch.cat(slots, 1) for slots in zip(*new, strict=True))
        logits = F.linear(decoder.layer_norm(x.view(1, 1, WIDTH)), decoder.embed_tokens.weight)
        return {"logits": logits, "key_cache_updates": keys, "value_cache_updates": values}


class UncachedDecoder(torch.nn.Module):
    """Its name for the encoder's output is its own, so only the shape links the two."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder = whisper.model.decoder
        self.register_buffer("mask", torch.full((1, 1, LENGTH, LENGTH), -1e4).triu(1))

    @staticmethod
    def example():
        tokens = torch.zeros(1, LENGTH, dtype=torch.int32)
        return {"tokens": tokens, "audio": torch.randn(1, WIDTH, 1, FRAMES)}

    def forward(self, tokens, audio):
        x = self.decoder.embed_tokens(tokens) + self.decoder.embed_positions.weight
        for layer in self.decoder.layers:
            x = layer(x, self.mask, audio[:, :, 0].mT)
        return F.linear(self.decoder.layer_norm(x), self.decoder.embed_tokens.weight)
