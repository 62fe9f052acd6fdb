"""A script: starts SGLang with the arguments in argv[1]; writes its results to argv[2]."""

import json
import os
import sys
from pathlib import Path

import sglang

WITNESS, BIAS = 11, 40


def log_probabilities(engine, batches, forced, steps):
    """Of prompts' own tokens; then at each step, of `WITNESS` less that of `forced`."""
    options = {"max_new_tokens": steps, "temperature": 0, "logit_bias": {str(forced): BIAS}}
    asked = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [WITNESS]}
    found = []
    for batch in batches:
        for result in engine.generate(input_ids=batch, sampling_params=options, **asked):
            given = result["meta_info"]
            found += [value for value, *_ in given["input_token_logprobs"][1:]]
            found += [value + BIAS for ((value, *_),) in given["output_token_ids_logprobs"]]
    return found


def next_tokens(engine, prompts):
    options = {"max_new_tokens": 1, "temperature": 0, "ignore_eos": True}
    results = (engine.generate(input_ids=prompt, sampling_params=options) for prompt in prompts)
    return [result["output_ids"][0] for result in results]


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    asked, update = arguments.pop("asked"), arguments.pop("update", None)
    prompts = arguments.pop("prompts", None)
    # The port that it would find is an ephemeral one, which a neighbour may take meanwhile.
    with sglang.Engine(**arguments, nccl_port=20_000 + os.getpid() % 10_000) as engine:
        runs = [next_tokens(engine, prompts) if prompts else log_probabilities(engine, *asked)]
        if update:
            while not engine.flush_cache().success:  # finished requests linger for one more step
                pass
            assert engine.update_weights_from_disk(update)[0]
            runs.append(log_probabilities(engine, *asked))
    Path(sys.argv[2]).write_text(json.dumps(runs))
