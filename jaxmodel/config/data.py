"""The config of a run's data."""

from typing import Literal

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Count, Length, NonNegative, Size
from jaxmodel.support.errors import require


class InstructionConfig(Config):
    """How MindSpeed's tuning reads its instruction files. The last three apply to chats too.

    Attributes:
        ends: What ends a sample in a packed row: a change of the number in its attention mask, or
            the token that ends a document.
        cut: What a long sample loses: its "end", or its last "turns", with the prompt and the
            answer of one both shortened. With "turns_and_eos", its last token stays too.
        shuffle: Each epoch has a new order. Otherwise it has that of the files.
        epoch_multiple: An epoch is filled up to a multiple of this, with its first samples.
        mean_over: The training loss is the mean of the means of so many consecutive rows. Unset,
            all of a step's labels count alike.
    """

    ends: Literal["attention_mask", "eod"] = "attention_mask"
    cut: Literal["turns", "turns_and_eos", "end"] = "turns"
    shuffle: bool = True
    epoch_multiple: Size = 1
    mean_over: Size | None = None


class DataConfig(Config):
    """Where the tokens come from, and how documents are packed.

    Attributes:
        paths: Text, JSON or table files, folders of them or `.bin/.idx` prefixes, written as for
            Megatron's `--data-path`: either paths alone, or a weight before each.
        split: The shares of training, validation and test.
        valid_paths: Validation data of its own; then all of `paths` is for training.
        tokenizer: "bytes", a folder or a hub id. Unset, it is the initial model's, or bytes.
        eod_id: The token that ends a document; the tokenizer's by default.
        reset_attention: No state or attention crosses the end of a document.
        reset_positions: Positions restart with each document.
        segment_length: With `reset_attention`, state and attention stop after every so many
            tokens of a row, in place of the ends of documents. Positions still follow those.
        mask_eod_loss: No loss where the input token ends a document.
        chat_template: A Jinja file, or a model whose template is taken, in place of the
            tokenizer's own. It is saved with the model.
        columns: What the columns of JSON and tables hold, as in `["prompt=question",
            "completion=answer"]`. No others are then read. By default their names decide.
        pack: Several chats share a row. Otherwise each is padded to a row.
        instructions: If set, the data must be chats or MindSpeed's instruction files.
    """

    paths: tuple[str, ...] = ()
    split: tuple[NonNegative, NonNegative, NonNegative] = (969, 30, 1)
    valid_paths: tuple[str, ...] = ()
    tokenizer: str | None = None
    eod_id: Count | None = None
    reset_attention: bool = True
    reset_positions: bool = True
    segment_length: Length | None = None
    mask_eod_loss: bool = False
    chat_template: str | None = None
    pack: bool = True
    columns: tuple[str, ...] = ()
    instructions: InstructionConfig | None = None

    def _validate(self) -> None:
        require(self.split[0] > 0, f"split {self.split} leaves nothing to train on")
        require(
            self.reset_attention or not self.segment_length, "segment_length needs reset_attention"
        )
