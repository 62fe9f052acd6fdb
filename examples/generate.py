"""Generates text with a mixture-of-experts model, on its stock experts and then on gemm_dispatch's.

Needs transformers. The default model is a download of 2.7 GB.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemm_dispatch.integrations.transformers import quantize_experts


def encode(tokenizer, prompt):
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def timed_generation(model, inputs, tokens):
    """The new tokens, and how many came each second, the prompt's time included."""
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # warms up
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    new_tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return new_tokens, len(new_tokens) / (time.perf_counter() - start)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="Hub name or folder"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="by default, bfloat16 on a GPU and float32 on a CPU",
    )
    parser.add_argument(
        "--format",
        choices=["bf12", "fp8_block", "fp8", "int8", "int4", "int4_zp", "mxfp4", "nvfp4"],
        help="quantise the experts before gemm_dispatch's turn",
    )
    options = parser.parse_args(argv)
    if options.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {options.tokens}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = options.dtype or ("bfloat16" if device == "cuda" else "float32")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    if not any(hasattr(module, "_apply_gate") for module in model.modules()):
        parser.error(f"{options.model} has no experts that transformers can swap")
    inputs = encode(tokenizer, options.prompt).to(device)

    rates = []
    for name in ("stock", "gemm_dispatch"):
        if name != "stock":
            model.set_experts_implementation(name)
            if options.format:
                quantize_experts(model, options.format)
        tokens, rate = timed_generation(model, inputs, options.tokens)
        print(
            f"\n{name}: {rate:.1f} tokens/s\n{tokenizer.decode(tokens, skip_special_tokens=True)}"
        )
        rates.append(rate)
    experts = f" with {options.format} experts" if options.format else ""
    print(f"\nspeed-up {rates[1] / rates[0]:.2f}x{experts} ({dtype}, {device})")


if __name__ == "__main__":
    main()
