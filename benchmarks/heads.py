"""transformers' own figures for the shipped recipes of text classifiers and encoder-decoders,
on the rows that those recipes score.

python benchmarks/heads.py distilbert-sst2 | reranker | flan-t5-small
"""

import math
import sys

import torch
from scipy.stats import spearmanr
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from quantlab.runs.recipe import load_recipe
from quantlab.tasks.data.examples import LABELLED, read_examples
from quantlab.tasks.data.samples import Dataset

BATCH = 32


@torch.inference_mode()
def main(name: str) -> None:
    recipe = load_recipe(name).recipe
    found = read_examples(recipe.evaluate.source(True), "evaluation", LABELLED)
    rows = Dataset(found.name, found.rows).take(recipe.evaluate.samples).samples
    rows = sorted(rows, key=lambda row: len(" ".join(row.texts)))
    batches = [
        list(map(list, zip(*(row.texts for row in rows[start : start + BATCH]), strict=True)))
        for start in range(0, len(rows), BATCH)
    ]
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    options = {"padding": True, "return_tensors": "pt"}
    if recipe.prompt:
        model, total, count = AutoModelForSeq2SeqLM.from_pretrained(recipe.model), 0.0, 0
        for sources, targets in batches:
            inputs = tokenizer([recipe.prompt + s for s in sources], text_target=targets, **options)
            is_real = inputs.labels != tokenizer.pad_token_id
            inputs["labels"] = inputs.labels.where(is_real, -100)
            total, count = total + model(**inputs).loss * is_real.sum(), count + is_real.sum()
        print(f"perplexity {math.exp(total / count):.4f} on {count} tokens")
        return
    model = AutoModelForSequenceClassification.from_pretrained(recipe.model)
    logits = torch.cat([model(**tokenizer(*batch, **options)).logits for batch in batches])
    labels = torch.tensor([float(row.label) for row in rows])
    if logits.shape[1] == 1:
        print(f"Spearman {spearmanr(logits[:, 0], labels).statistic:.5f} on {len(rows)} pairs")
    else:
        print(f"{(logits.argmax(1) == labels).sum()} of {len(rows)} right")


if __name__ == "__main__":
    main(*sys.argv[1:])
