"""Tiny random speech, text and image encoders, saved as Hugging Face folders."""

import json
import string

import pytest
import torch
import transformers

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
SIZES = {
    "hidden_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def save_ctc(folder, kind="wav2vec2", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        **SIZES,
        vocab_size=len(LETTERS),
        conv_dim=(32, 32, 32),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.1,
        **options,
    )
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({c: i for i, c in enumerate(LETTERS)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


WORDS = [f"w{index}" for index in range(120)]


def save_encoder(folder, kind="bert", **options):
    """A plain text encoder with 24 positions, and a tokenizer that knows `WORDS`."""
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    options = {"max_position_embeddings": 24, "initializer_range": 0.1, **SIZES, **options}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(vocabulary), pad_token_id=0, **options
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    ids = {word: index for index, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=ids).save_pretrained(folder)
    return folder


def save_vision(folder, kind="dinov2", labels=None, **options):
    """An encoder, or with `labels` a classifier, whose processor gives 32 by 32 pixels."""
    torch.manual_seed(0)
    if labels:
        options["id2label"] = dict(enumerate(labels))
    auto = transformers.AutoModelForImageClassification if labels else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **options))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.5, 2)
    model.save_pretrained(folder)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 36},
        "crop_size": {"height": 32, "width": 32},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def check_probe(task, sample, outputs, draws=300):
    """`loss`, `divergence` and the mean square of `probe` agree on a small change."""
    ((name, reference),) = outputs.items()
    generator = torch.Generator().manual_seed(0)
    change = (
        0.02 * reference.std() * torch.randn(reference.shape, generator=generator).to(reference)
    )
    moved = {name: reference + change}
    loss = task.loss(task.measure(sample, moved, outputs))
    assert task.divergence(sample, moved, outputs).item() == pytest.approx(loss, rel=0.02)
    leaf = reference.clone().requires_grad_()
    probes = (task.probe(sample, {name: leaf}, generator) for _ in range(draws))
    squares = [(torch.autograd.grad(probe, leaf)[0] * change).sum() ** 2 for probe in probes]
    assert torch.stack(squares).mean().item() == pytest.approx(loss, rel=0.25)
