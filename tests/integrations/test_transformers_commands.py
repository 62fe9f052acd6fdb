"""The example and the benchmarks that run models, at tiny sizes; and a real model, on request:

TEST_REAL_MODEL=1 python -m pytest tests/integrations/test_transformers_commands.py
"""

import json
import os
import re
import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from benchmarks import generate, perplexity, real_routing  # noqa: E402
from benchmarks.record_routing import MODEL  # noqa: E402
from gemm_dispatch.integrations.transformers import layer  # noqa: E402

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
SHORT_RUN = ["--tiny", "--layers", "2", "--length", "32", "--steps", "2", "--rounds", "2"]


def save_model(folder, config):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def run_example(folder, config, *more):
    save_model(folder, config)
    options = ["--model", str(folder), "--prompt", "w3 w4", "--tokens", "5", "--dtype", "float32"]
    runpy.run_path(str(EXAMPLE))["main"]([*options, *more])


def test_the_example_prints_the_same_text_twice(tmp_path, capsys):
    run_example(tmp_path, transformers.Qwen3MoeConfig(**generate.TINY, num_hidden_layers=1))
    texts = dict(re.findall(r"(\w+): [\d.]+ tokens/s\n(w.*)", capsys.readouterr().out))
    assert texts["stock"] == texts["gemm_dispatch"]


def test_the_example_quantises(tmp_path, capsys, monkeypatch):
    formats, fused_moe = set(), layer.fused_moe

    def spy(hidden, w13, *args, **kwargs):
        formats.add(w13.format)
        return fused_moe(hidden, w13, *args, **kwargs)

    monkeypatch.setattr(layer, "fused_moe", spy)
    config = transformers.Qwen3MoeConfig(**generate.TINY, num_hidden_layers=1)
    run_example(tmp_path, config, "--format", "mxfp4")
    assert formats == {"mxfp4"} and "with mxfp4 experts" in capsys.readouterr().out


def test_the_perplexity_benchmark_agrees_with_the_model_s_loss(tmp_path, capsys):
    config = transformers.Qwen3MoeConfig(
        **generate.TINY, num_hidden_layers=1, initializer_range=0.1
    )
    save_model(tmp_path, config)
    (tmp_path / "book.txt").write_text(" ".join(f"w{i}" for i in range(32)))
    options = [
        "--passages",
        "1",
        "--length",
        "16",
        "--formats",
        "int8",
        "int4",
        "--beside",
        "eager",
    ]
    perplexity.main([str(tmp_path / "book.txt"), "--model", str(tmp_path), *options])
    rows = re.findall(
        r"\| (\w+) \| \d+ \| ([\d.]+) \| (-?[\d.]+) \|.* (.+)%", capsys.readouterr().out
    )
    labels, perplexities, divergences, exact = zip(*rows, strict=True)

    passage = torch.arange(16, 32)[None]
    loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(passage, labels=passage).loss
    assert labels == ("plain", "eager", "int8", "int4")
    assert float(exact[0]) == float(exact[1]) == 100 > 10 * float(exact[2])
    assert float(perplexities[0]) == pytest.approx(loss.exp().item(), rel=1e-3)
    assert (
        0
        == float(divergences[0])
        == float(divergences[1])
        < float(divergences[2])
        < float(divergences[3])
    )


def test_the_example_refuses_a_dense_model(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example(tmp_path, transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    assert "has no experts" in capsys.readouterr().err


def test_the_generate_benchmark_times_both_phases(capsys):
    generate.main(SHORT_RUN)
    rows = re.findall(
        r"\| (prefill|decode).*\| gemm_dispatch \| [\d.]+ \|", capsys.readouterr().out
    )
    assert rows == ["prefill", "decode"]


def test_the_generate_benchmark_refuses_wrong_logits(monkeypatch):
    right = layer.fused_moe
    monkeypatch.setattr(layer, "fused_moe", lambda *a, **k: right(*a, **k) / 2)
    with pytest.raises(SystemExit, match="logits differ"):
        generate.main(SHORT_RUN)


def test_the_recorded_counts_are_those_of_whole_batches():
    record = json.loads(real_routing.RECORD.read_text())
    for tokens, samples in record["counts"].items():
        counts = torch.tensor(samples)
        assert counts.shape[1] == record["experts"] and counts.max() <= int(tokens)
        assert counts.sum(dim=1).unique().tolist() == [int(tokens) * record["top_k"]]


def test_the_routing_benchmark_compares_with_the_fastest(tmp_path, capsys):
    record = {"model": "tiny", "hidden": 256, "intermediate": 128, "experts": 4, "top_k": 2}
    (tmp_path / "tiny.json").write_text(json.dumps(record | {"counts": {3: [[3, 0, 2, 1]]}}))
    real_routing.main(["--record", str(tmp_path / "tiny.json"), "--dtype", "float32"])
    ratios = re.findall(r"\| ([\d.]+) \| ([\d.]+) \|\n", capsys.readouterr().out)
    assert len(ratios) == 2 and all(float(ratio) >= 1 for row in ratios for ratio in row)


@pytest.mark.skipif(not os.getenv("TEST_REAL_MODEL"), reason="TEST_REAL_MODEL=1 downloads 2.7 GB")
def test_granite_gives_the_greedy_tokens_of_eager():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(MODEL)(
        "A prism splits", return_tensors="pt"
    )
    lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
    runs = []
    for implementation in ("eager", "gemm_dispatch"):
        model.set_experts_implementation(implementation)
        assert set(model.get_experts_implementation().values()) == {implementation}
        runs.append(
            model.generate(
                **inputs,
                **lengths,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
        )
    assert runs[1].sequences.tolist() == runs[0].sequences.tolist()
    torch.testing.assert_close(runs[1].logits, runs[0].logits, rtol=0, atol=1e-3)
