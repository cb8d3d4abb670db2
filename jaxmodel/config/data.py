"""The config of a run's data."""

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Count, Length, NonNegative
from jaxmodel.support.errors import require


class DataConfig(Config):
    """Where the tokens come from, and how documents are packed.

    Attributes:
        paths: Text files, folders of them, JSON Lines or `.bin/.idx` prefixes, written as for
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
        pack: Several chats or instructions share a row. Otherwise each is padded to a row.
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

    def _validate(self) -> None:
        require(self.split[0] > 0, f"split {self.split} leaves nothing to train on")
        require(
            self.reset_attention or not self.segment_length, "segment_length needs reset_attention"
        )
