"""SmolLM2 behind the real command, through the `openai` client and lm-evaluation-harness."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.torch_bridge.server import servers

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("What is the capital of France?", ["Berlin", "Paris", "a large river"], 1),
    ("How many legs has a spider?", ["Eight", "Six", "Twenty-two and a half"], 0),
    ("Which is a fruit?", ["Granite", "A café", "Apple"], 2),
    ("What is 17 times 23?", ["381", "391", "401"], 1),
    ("What does 水 mean?", ["Fire", "Water", "山"], 1),
]


@pytest.fixture(scope="module")
def peer():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def smol(peer, tmp_path_factory):
    log = tmp_path_factory.mktemp("smol") / "log"
    with servers.command(SMOL, log, "--slots=4", "--max-length=256") as client:
        yield client


def test_the_openai_client_streams_two_turns_of_a_chat(smol, peer):
    api = openai.OpenAI(base_url=smol.url, api_key="unused")
    tokenizer, messages, usages = transformers.AutoTokenizer.from_pretrained(SMOL), [], []
    for question in ("What is the capital of France?", "And of Japan? Write it in Japanese."):
        messages.append({"role": "user", "content": question})
        *chunks, last = api.chat.completions.create(
            model=SMOL,
            messages=messages,
            temperature=0,
            max_tokens=40,
            stream=True,
            stream_options={"include_usage": True},
        )
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        want = peer.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        text = tokenizer.decode(want[prompt.input_ids.shape[1] :], skip_special_tokens=True)
        assert len(chunks) > 3
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        assert last.usage.total_tokens == len(want)
        messages.append({"role": "assistant", "content": text})
        usages.append(last.usage)
    assert usages[1].prompt_tokens_details.cached_tokens == usages[0].total_tokens - 1


def tasks(folder):
    """A task of each of the harness's three kinds, on a local file."""
    lines = [{"q": q, "options": x, "right": i, "answer": x[i]} for q, x, i in QUESTIONS]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder)}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    shared |= {"doc_to_text": "Question: {{q}}\nAnswer:", "doc_to_target": "answer"}
    until = {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False}
    kinds = {
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": "right"},
        "generate_until": {"generation_kwargs": until},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
    }
    return [shared | own | {"task": kind, "output_type": kind} for kind, own in kinds.items()]


def test_the_harness_scores_as_it_does_through_transformers(smol, tmp_path, monkeypatch):
    import datasets
    import lm_eval

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Or it reports the use of "json".
    endpoint = f"model={SMOL},base_url={smol.url}/completions,tokenizer_backend=huggingface"
    models = {"local-completions": endpoint, "hf": f"pretrained={SMOL},dtype=float32"}
    ours, theirs = (
        lm_eval.simple_evaluate(
            name, options, tasks(tmp_path), batch_size=4, device="cpu", bootstrap_iters=0
        )
        for name, options in models.items()
    )
    for task, samples in theirs["samples"].items():
        got, want = (
            [x["filtered_resps"] for x in each] for each in (ours["samples"][task], samples)
        )
        assert len(want) == len(QUESTIONS)
        if task == "generate_until":
            assert got == want
        else:  # Log-likelihoods and, for a choice, whether it is the greedy one.
            np.testing.assert_allclose(np.array(got, float), np.array(want, float), atol=1e-3)
    accuracies = [run["results"]["multiple_choice"]["acc,none"] for run in (ours, theirs)]
    assert accuracies[0] == accuracies[1] > 0
