"""A script: starts vLLM with the arguments in argv[1], and writes log-probabilities to argv[2]."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def log_probabilities(engine, batches, forced, steps):
    """Of prompts' own tokens, and of one that decode is made to repeat."""
    options = SamplingParams(
        max_tokens=steps, prompt_logprobs=0, logprobs=0, allowed_token_ids=[forced], ignore_eos=True
    )
    found = []
    for batch in batches:
        for result in engine.generate([{"prompt_token_ids": ids} for ids in batch], options):
            scores = *result.prompt_logprobs[1:], *result.outputs[0].logprobs
            tokens = *result.prompt_token_ids[1:], *[forced] * steps
            found += [step[token].logprob for step, token in zip(scores, tokens, strict=True)]
    return found


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    asked, reloads = arguments.pop("asked"), arguments.pop("reloads", False)
    engine = LLM(**arguments)
    runs = [log_probabilities(engine, *asked)]
    if arguments.get("enable_sleep_mode"):
        engine.sleep(level=1)
        engine.wake_up()
        runs.append(log_probabilities(engine, *asked))
        engine.sleep(level=2)  # which forgets the weights
        engine.wake_up()
    if reloads:
        engine.collective_rpc("reload_weights")
        runs.append(log_probabilities(engine, *asked))
    Path(sys.argv[2]).write_text(json.dumps(runs))
