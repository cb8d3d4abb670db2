"""The sampling settings of a model's `generation_config.json`, as transformers reads them."""

from collections.abc import Mapping
from typing import Any

from jaxmodel.config.sampling import Sampling
from jaxmodel.formats.assets import asset_json
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, notice

FILE = "generation_config.json"

_DO_SAMPLE_DEFAULTS = {"temperature": 1.0, "top_k": 50}
_ALWAYS = ("max_new_tokens", "repetition_penalty", "stop_strings")
_FILTERS = ("top_k", "top_p")

# Settings that change transformers' output and are not implemented, each with its neutral value.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_time", "exponential_decay_length_penalty")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "dola_layers")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
}
_UNSUPPORTED_FILTERS = {
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def stored_sampling(
    assets: Assets, given: Mapping[str, Any], *, flags: bool = True
) -> dict[str, Any]:
    """The fields of `Sampling` that the file sets, and that are not `given` already.

    A setting that would change the output and that `Sampling` lacks gets a notice. `flags` says
    that the command can override the file.
    """
    keys = {key: x for key, x in asset_json(assets, FILE).items() if x not in (None, [], {})}
    do_sample = keys.get("do_sample", False)
    if not isinstance(do_sample, bool):
        raise InputError(f"{FILE}: do_sample must be true or false, not {do_sample!r}; correct it")
    if do_sample:
        keys = _DO_SAMPLE_DEFAULTS | keys
    is_random = bool(given.get("temperature", do_sample and keys["temperature"]))
    names = (*_ALWAYS, *("temperature",) * do_sample, *_FILTERS * is_random)
    found = {name: keys[name] for name in names if name in keys and name not in given}

    unsupported = _UNSUPPORTED | (_UNSUPPORTED_FILTERS if is_random else {})
    if "max_new_tokens" not in {*keys, *given}:
        unsupported["max_length"] = None
    if named := [key for key, off in unsupported.items() if keys.get(key, off) != off]:
        notice(f"{FILE} sets {', '.join(named)}, which transformers applies and this does not")
    for name, value in found.items():
        try:
            found[name] = checked_setting(name, value)
        except InputError as error:
            flag = "--stop" if name == "stop_strings" else f"--{name.replace('_', '-')}"
            raise InputError(f"{FILE}: {error}; correct it" + f", or give {flag}" * flags) from None
    return found


def served_sampling(assets: Assets) -> dict[str, Any]:
    """A server's defaults: those of the file, but a temperature of 1 unless it samples at one."""
    samples = asset_json(assets, FILE).get("do_sample") is True
    given = {} if samples else {"temperature": 1.0}
    return stored_sampling(assets, given, flags=False) | given


def checked_setting(name: str, value: object) -> Any:
    """One field of `Sampling`. A filter that keeps every token becomes None."""
    if name == "stop_strings" and isinstance(value, str):
        value = [value]
    off = name in _FILTERS and (name, value) in (("top_k", 0), ("top_k", -1), ("top_p", 1))
    return getattr(Sampling.from_dict({name: None if off else value}), name)
