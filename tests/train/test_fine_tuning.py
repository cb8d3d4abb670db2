import json

import numpy as np
import pytest

import jaxmodel
from jaxmodel.checkpoint.sources import open_run
from jaxmodel.cli.main import main
from tests.formats.families import logits
from tests.helpers import assert_close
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


def sharegpt(path, cities):
    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    turns = ([{"from": roles[m["role"]], "value": m["content"]} for m in chat(c)] for c in cities)
    path.write_text(json.dumps([{"conversations": one} for one in turns]))
    return path


@pytest.mark.slow
def test_a_lora_fine_tune_of_smollm2_everywhere(tmp_path, capsys):
    import peft
    import torch
    import transformers

    import torch_bridge

    data = sharegpt(tmp_path / "train.json", ["Paris", "Lima", "Oslo", "Cairo", "Delhi", "Rome"])
    unseen, run = sharegpt(tmp_path / "unseen.json", ["Tokyo", "Accra"]), tmp_path / "run"
    flags = "--lora-rank 8 --epochs 1 --batch-size 1 --seq-len 48 --lr 1e-3 --split 1"
    assert main(["train", f"--init={MODEL}", f"--data={data}", f"--out={run}", *flags.split()]) == 0

    def evaluated(source):
        capsys.readouterr()
        assert main(["eval", str(source), f"--data={unseen}", "--seq-len=48", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    before, after = evaluated(MODEL), evaluated(run)
    assert after < before / 2
    files = [path for path in (run / "checkpoints").rglob("*") if path.is_file()]
    share = sum(path.stat().st_size for path in files) / (134_515_008 * 3 * 4)
    assert share < 0.05

    for format in ("peft", "hf"):
        assert main(["convert", str(run), str(tmp_path / format), "--to", format]) == 0
    tokens = np.array([jaxmodel.formats.Tokenizer(open_run(run).assets).encode("Where is Bern?")])
    expected, float32 = jaxmodel.load(run)(tokens).logits, {"dtype": torch.float32}
    others = {
        "PEFT": lambda: peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft", **float32),
        "transformers": lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        "the bridge": lambda: torch_bridge.load(MODEL, adapter=tmp_path / "peft", device="cpu"),
    }
    print(f"loss {before:.3f} before and {after:.3f} after; checkpoint {share:.2%} of a full one")
    for name, load in others.items():
        found = logits(load(), tokens)
        print(name, np.abs(found - expected).max() / np.abs(expected).max())
        assert_close(found, expected, 1e-4, name)
