"""The calls that swift-transformers and WhisperKit make, in their order, types and shapes.

They share nothing with quantlab's own decoding. A model is anything with the `predict` and
`make_state` of coremltools, so `benchmarks/runtimes.py` replays real packages with them.
"""

import numpy as np

WHISPERKIT_SLOTS = 224
WHISPERKIT_MODELS = ("MelSpectrogram", "AudioEncoder", "TextDecoder")


class SwiftTransformers:
    """One sequence, on a new state. The mask is all zeros, and one longer than the tokens."""

    def __init__(self, model):
        self.model, self.state, self.count = model, model.make_state(), 0

    def prefill(self, prompt):
        """The logits of every token. The Swift caller reads only the last row."""
        self.count += len(prompt)
        inputs = {
            "inputIds": np.array([prompt], np.int32),
            "causalMask": np.zeros((1, 1, 1, self.count + 1), np.float16),
        }
        return self.model.predict(inputs, self.state)["logits"][0]

    def extend(self, token):
        return self.prefill([token])[0]

    def logits(self, tokens, prompt_length):
        """[tokens, vocabulary], for a text whose start is the prompt."""
        first = self.prefill(tokens[:prompt_length])
        return np.stack([*first, *map(self.extend, tokens[prompt_length:])])

    def generate(self, prompt, most, end=None):
        tokens = [int(self.prefill(prompt)[len(prompt) - 1].argmax())]
        while len(tokens) < most and tokens[-1] != end:
            tokens.append(int(self.extend(tokens[-1]).argmax()))
        return tokens


class WhisperKit:
    """Its caches outlive a window, and are never cleared. `cache_shape` is that of `key_cache`."""

    def __init__(self, mel, encoder, decoder, cache_shape, window=480_000):
        self.mel, self.encoder, self.decoder, self.window = mel, encoder, decoder, window
        self.caches = {n: np.zeros(cache_shape, np.float16) for n in ("key_cache", "value_cache")}
        self.slots = cache_shape[-1]

    def hear(self, audio):
        """Start a window. Only the masks are reset."""
        padded = np.pad(audio[: self.window], (0, max(0, self.window - len(audio))))
        self.features = self.mel.predict({"audio": padded.astype(np.float32)})
        self.embeds = self.encoder.predict(self.features)
        self.position, self.alignment = 0, []
        self.update = np.zeros((1, self.slots), np.int32)
        self.padding = np.full((1, self.slots), -10000, np.float16)

    def step(self, token):
        at = self.position
        self.update[0, at - 1], self.update[0, at], self.padding[0, at] = 0, 1, 0
        inputs = {
            "input_ids": np.array([token], np.int32),
            "cache_length": np.array([at], np.int32),
            "kv_cache_update_mask": self.update,
            "decoder_key_padding_mask": self.padding,
        }
        outputs = self.decoder.predict(inputs | self.caches | self.embeds)
        for name, cache in self.caches.items():
            cache[..., at] = outputs[f"{name}_updates"][..., 0]
        self.alignment.append(outputs["alignment_heads_weights"][0])
        self.position += 1
        return outputs["logits"][0, 0]

    def transcribe(self, audio, prompt, end, suppressed=(), suppressed_first=()):
        """Greedy tokens, without the prompt and the end."""
        self.hear(audio)
        for token in prompt[:-1]:
            self.step(token)
        token, tokens = prompt[-1], []
        while self.position < min(self.slots, WHISPERKIT_SLOTS) - 1:
            logits = self.step(token).astype(np.float32)
            logits[[*suppressed, *(() if tokens else suppressed_first)]] = -np.inf
            if (token := int(logits.argmax())) == end:
                break
            tokens.append(token)
        return tokens
