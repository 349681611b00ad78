"""`quantlab generate`."""

import json
import math
from typing import Annotated, Any

from typer import BadParameter, Option

from quantlab.cli import options
from quantlab.support.errors import recorded_warnings
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise BadParameter("it must be a number.")
    return number


def _unicode(text: str) -> str:
    if text.encode(errors="ignore").decode() != text:
        raise BadParameter("it is not valid text in the terminal's encoding.")
    return text


def generate_command(
    model: options.ModelArgument,
    prompt: Annotated[
        str, Option(help="The text to continue or, with --chat, to answer.", callback=_unicode)
    ],
    tokens: Annotated[int, Option(min=1, help="The most tokens to write.")] = 64,
    chat: Annotated[
        bool, Option("--chat", help="Put the prompt through the tokenizer's chat template.")
    ] = False,
    tokenizer: options.TokenizerOption = None,
    reference: options.ReferenceOption = None,
    temperature: Annotated[
        float, Option(min=0, help="Above 0, sample in place of the likeliest.", callback=_finite)
    ] = 0,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the sampling.")] = 0,
    as_json: options.JsonOption = False,
    function: options.FunctionOption = None,
    precision: options.PrecisionOption = "fp32",
    device: options.DeviceOption = "auto",
    memory: options.MemoryOption = None,
    trust_remote_code: options.TrustOption = False,
) -> None:
    """Write text with a language model, and compare it with the float model's."""
    from quantlab.runs.language import Opening, generate
    from quantlab.tasks.language.generation import printable

    opening = Opening(model, reference, tokenizer, function, precision, device)
    with recorded_warnings() as issued, trusting(trust_remote_code), limited_to(memory):
        result = generate(opening, prompt, tokens, chat, temperature, seed)
    if as_json:
        print(json.dumps(result | {"warnings": issued}))
    else:
        print(printable(_beside(result, model, reference) if reference else result["text"]))


def _beside(result: dict[str, Any], model: str, reference: str) -> str:
    at, theirs = result["first_difference"], result["reference"]
    if at is None:
        count = min(len(own["token_ids"]) for own in (result, theirs))
        outcome = f"They agree on all {count} token(s)."
    else:
        common = result["common_text"]
        after = f", after {'...' * (len(common) > 40)}{common[-40:]!r}" if at else ""
        outcome = f"They first differ at token {at + 1}{after}."
    return (
        f"{model}:\n{result['text']}\n\n{reference}, the reference:\n{theirs['text']}\n\n{outcome}"
    )
