import json

import pytest

from jaxmodel.cli.main import main
from tests.train.support import metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(city):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Where is {city}?"},
        {"role": "assistant", "content": f"Arr, {city} be over yonder, matey!"},
    ]


def answer_loss(source, messages):
    """The loss on the assistant's turn, by transformers alone."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def tokens(messages, **options):
        return tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"]

    whole = tokens(messages)[:, :-1]  # The line break after the turn is not the assistant's.
    labels = whole.clone()
    labels[:, : tokens(messages[:-1], add_generation_prompt=True).shape[1]] = -100
    with torch.no_grad():
        return model(whole, labels=labels).loss.item()


@pytest.mark.slow
def test_transformers_sees_the_lower_loss_of_a_fine_tuned_smollm2(tmp_path):
    pytest.importorskip("transformers")
    cities = ["Paris", "Lima", "Oslo", "Cairo", "Delhi", "Rome", "Seoul", "Quito"]
    data, run, exported = tmp_path / "chats.jsonl", tmp_path / "run", tmp_path / "hf"
    data.write_text("".join(json.dumps({"messages": chat(city)}) + "\n" for city in cities))
    flags = "--steps 5 --batch-size 1 --seq-len 48 --lr 1e-4 --eval-steps 0"
    assert main(["train", f"--init={MODEL}", f"--data={data}", f"--out={run}", *flags.split()]) == 0
    assert main(["convert", str(run), str(exported), "--to", "hf"]) == 0

    records = metrics(run)
    assert records[0]["tokens"] < 16  # Only the answer counts.
    assert records[-1]["loss"] < records[0]["loss"] / 2
    before, after = (answer_loss(source, chat("Tokyo")) for source in (MODEL, exported))
    print(f"on an unseen chat, transformers measures {before:.3f} before and {after:.3f} after")
    assert after < before / 2
