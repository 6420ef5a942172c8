"""The whole loop, on a tiny model of Llama's kind whose steps are large enough to show stale weights."""

import re
import sys

import pytest

from tests.client.cli.commands import REPOSITORY, Command, run

STEPS = 4


def save_a_tiny_model(folder):
    import torch
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 65, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, tie_word_embeddings=True, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)


@pytest.mark.timeout(400)  # seven processes import torch and transformers
def test_both_servers_sample_from_the_trainers_weights_and_a_killed_one_comes_back(url, tmp_path):
    env = {"RES_OPTIONS": "attempts:0", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    code = f"from {__name__} import save_a_tiny_model; save_a_tiny_model({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=REPOSITORY, env=env)
    options = "--url", url, "--model", tmp_path, "--steps", STEPS, "--lr", 0.05
    with Command(sys.executable, REPOSITORY / "examples" / "rl_loop.py", *options, env=env) as loop:
        printed, complaints = loop.communicate()
    assert loop.returncode == 0, printed + complaints

    steps = re.findall(r"step (\d): .*; (\w+) sampled version (\d), off by (\S+);", printed)
    assert len(steps) == 2 * STEPS and "starting it again" in printed
    assert all(step == version and float(gap) < 0.05 for step, _, version, gap in steps), printed
    assert {server for step, server, _, _ in steps if int(step) == STEPS - 1} == {"pair", "single"}
