"""A script: starts vLLM with the arguments in argv[1], and writes log-probabilities to argv[2]."""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams

FORCED, STEPS = 7, 8


def log_probabilities(engine):
    """Of prompts' own tokens, and of one that decode is made to repeat, alone and in a batch."""
    prompts = torch.randint(512, (4, 100), generator=torch.Generator().manual_seed(0)).tolist()
    options = SamplingParams(
        max_tokens=STEPS, prompt_logprobs=0, logprobs=0, allowed_token_ids=[FORCED], ignore_eos=True
    )
    found = []
    for batch in (prompts[:1], prompts):
        for result in engine.generate([{"prompt_token_ids": ids} for ids in batch], options):
            steps = *result.prompt_logprobs[1:], *result.outputs[0].logprobs
            tokens = *result.prompt_token_ids[1:], *[FORCED] * STEPS
            found += [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
    return found


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    engine = LLM(**arguments)
    runs = [log_probabilities(engine)]
    if arguments.get("enable_sleep_mode"):
        engine.sleep(level=1)
        engine.wake_up()
        runs.append(log_probabilities(engine))
        engine.sleep(level=2)  # which forgets the weights
        engine.wake_up()
        engine.collective_rpc("reload_weights")
        runs.append(log_probabilities(engine))
    Path(sys.argv[2]).write_text(json.dumps(runs))
