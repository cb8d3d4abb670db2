"""Small corpora and tokenizers for the pipeline's tests."""

import dataclasses
import functools
import json

import numpy as np
import tokenizers

from jaxmodel.config.data import DataConfig
from jaxmodel.data import load_data
from jaxmodel.data.indexed import write_indexed
from jaxmodel.formats.stored import Assets

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load(*paths, seq_len=8, vocab_size=260, train=10, valid=0, assets=None, cache=None, **config):
    return load_data(
        DataConfig(paths=tuple(map(str, paths)), **config),
        seq_len=seq_len,
        vocab_size=vocab_size,
        seed=1234,
        train_samples=train,
        valid_samples=valid,
        assets=assets,
        cache_dir=cache,
    )


def column(dataset, key):
    return [dataset[i][key].tolist() for i in range(len(dataset))]


def rows(dataset):
    """Each sample as Megatron serves it: its inputs and its last target."""
    pairs = zip(column(dataset, "tokens"), column(dataset, "targets"), strict=True)
    return [tokens + targets[-1:] for tokens, targets in pairs]


def write_pair(prefix, documents, dtype=np.uint16):
    with write_indexed(prefix, dtype) as add:
        for document in documents:
            add(np.array(document))
    return prefix


def write_table(path, records):
    """Parquet or Arrow, with every key of any record as a column."""
    import pyarrow
    from pyarrow import parquet

    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    if path.suffix == ".parquet":
        parquet.write_table(table, path, row_group_size=2)
    else:
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
    return path


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@functools.cache
def bpe_assets(template=CHATML):
    """A tokenizer that merges across words' edges and puts a BOS before each text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the user asks and the assistant answers the question"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    settings = {"eos_token": "<|im_end|>", "chat_template": template}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Assets(tuple((name, text.encode()) for name, text in files.items()))


def without(assets, name):
    return dataclasses.replace(assets, files=tuple(f for f in assets.files if f[0] != name))
