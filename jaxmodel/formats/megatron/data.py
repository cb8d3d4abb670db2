"""The data flags as a `DataConfig`."""

from jaxmodel.config import DataConfig, ModelConfig, TrainConfig
from jaxmodel.config.data import InstructionConfig
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.prompt_types import read_prompt_type
from jaxmodel.formats.megatron.vocabulary import end_of_document, tokenizer_source
from jaxmodel.support.errors import notice, require
from jaxmodel.support.files import local_path

_TEXT_HANDLER = "GeneralPretrainHandler"


def read_data(flags: Flags, model: ModelConfig, train: TrainConfig, *, launch: bool) -> DataConfig:
    """Only a `launch` opens the tokenizer."""
    separate = flags.given("train_data_path", "valid_data_path")
    require(
        not (separate and flags.data_path),
        f"give --data-path or {' and '.join(separate)}, not both",
    )
    _ = flags.dataloader_type  # The parser accepts only the default.
    config = DataConfig(
        paths=flags.data_path or flags.train_data_path or (),
        split=(1, 0, 0) if separate else flags.split,
        valid_paths=flags.valid_data_path or (),
        tokenizer=_tokenizer(flags, launch),
        reset_attention=flags.reset_attention_mask,
    )
    if flags.is_instruction_dataset:
        config = _instructions(flags, config, train, launch)
    else:
        config = _documents(flags, config, model, train.seq_len, launch)
    require(
        config.eod_id is None or config.eod_id < model.vocab_size,
        f"the end of document ({config.eod_id}) is outside the {model.vocab_size} tokens; "
        "check --eod-id and --vocab-size",
    )
    return config


def _documents(
    flags: Flags, config: DataConfig, model: ModelConfig, seq_len: int, launch: bool
) -> DataConfig:
    tuning = flags.given("stage", "neat_pack", "no_shuffle")
    if flags.handler_name not in (None, _TEXT_HANDLER):
        tuning.append(f"--handler-name {flags.handler_name}")
    require(not tuning, f"{' and '.join(tuning)} can go only with --is-instruction-dataset; add it")
    require(
        not (flags.handler_name and (flags.pad_to_multiple_of or 1) > 1),
        "--pad-to-multiple-of is refused for raw text, whose documents are not padded; remove it",
    )
    packed, masked = config.reset_attention, flags.eod_mask_loss
    fixed = flags.fix_sub_seq_length
    if not (packed and 0 < fixed <= seq_len):
        fixed = None
        flags.without_effect("fix_sub_seq_length")
    positions = (packed or model.learned_positions) and flags.reset_position_ids
    return config.replace(
        eod_id=_eod_id(flags, launch) if packed or positions or masked else None,
        reset_positions=positions,
        segment_length=fixed,
        mask_eod_loss=masked,
    )


def _instructions(flags: Flags, config: DataConfig, train: TrainConfig, launch: bool) -> DataConfig:
    _ = flags.stage  # The parser accepts only the stage that these data are for.
    packed, neat = config.reset_attention, flags.neat_pack
    require(packed or not neat, "--neat-pack needs --reset-attention-mask; add it")
    require(
        flags.handler_name != _TEXT_HANDLER,
        f"--handler-name {_TEXT_HANDLER} cannot go with --is-instruction-dataset; remove one",
    )
    if flags.handler_name:
        require(
            (flags.enable_thinking or "").lower() != "false",
            "--enable-thinking false is refused for raw chats; give the files that MindSpeed's "
            "preprocess_data.py writes, without --handler-name",
        )
        notice(
            "raw chats get the tokenizer's chat template, not that of --prompt-type; for "
            "MindSpeed's own tokens, give the files that its preprocess_data.py writes"
        )
    if len(config.paths) > 2:
        notice("the data paths are blended, where MindSpeed's tuning reads only the first")
    by_eod = packed and not neat
    cuts_end = packed or flags.cut_max_seqlen
    prompt = read_prompt_type(flags) if by_eod or not cuts_end else None
    instructions = InstructionConfig(
        ends="eod" if by_eod else "attention_mask",
        cut="end" if cuts_end else "turns_and_eos" if prompt and prompt.shares_eos else "turns",
        shuffle=not flags.no_shuffle,
        epoch_multiple=train.batch_size if flags.padded_samples else 1,
        mean_over=None if flags.calculate_per_token_loss else flags.micro_batch_size or 1,
    )
    return config.replace(
        eod_id=_eod_id(flags, launch, prompt.eos if prompt else None) if by_eod else None,
        reset_positions=packed and flags.reset_position_ids,
        pack=bool(flags.handler_name) and flags.pack,
        instructions=instructions,
    )


def _eod_id(flags: Flags, launch: bool, token: str | None = None) -> int | None:
    if not flags.given("eod_id"):
        # Only a launch opens these files, but a dry run must not report them as unused.
        _ = flags.tokenizer_model, flags.vocab_file
    return end_of_document(flags, token) if launch else flags.eod_id


def _tokenizer(flags: Flags, launch: bool) -> str | None:
    """Token files need no tokenizer, so given a vocabulary size, a missing one is no error."""
    source = tokenizer_source(flags)
    optional = flags.given("vocab_size", "padded_vocab_size") and not flags.handler_name
    if launch and optional and source not in (None, "bytes") and not local_path(source).is_dir():
        notice(f"{source!r} is not a folder here, so checkpoints will not carry that tokenizer")
        return None
    return source
