"""What MindSpeed's `--prompt-type` changes once the data is tokenized."""

import json
from typing import NamedTuple

from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.support.errors import InputError, require, suggestion
from jaxmodel.support.files import read_text


class PromptType(NamedTuple):
    """A template.

    Attributes:
        shares_eos: Only its last answer ends with an EOS, which a long sample therefore keeps.
        eos: The token that takes the place of the tokenizer's EOS.
    """

    shares_eos: bool = False
    eos: str | None = None


_GROUPS = {
    PromptType(): """alpaca cpm deepseek2 deepseek2-lite deepseek3 default empty hunyuan intern2
        llama2 magistral minicpm3 mistral mixtral trl""",
    PromptType(shares_eos=True): """baichuan2 bailing_mini chatglm2 chatglm3 chatglm3_system gemma
        glm4 glm4_moe gpt_oss""",
    PromptType(eos="<|im_end|>"): "chatml chatml_de qwen qwen3 qwen_lf qwen_math_r1 qwen_r1",
    PromptType(eos="<|eot_id|>"): "llama3",
    PromptType(eos="<|endoftext|>"): "plm",
}
_KNOWN = {name: kind for kind, names in _GROUPS.items() for name in names.split()}


def read_prompt_type(flags: Flags) -> PromptType | None:
    if not (name := flags.prompt_type):
        return None
    if flags.prompt_type_path:
        return _from_file(flags.prompt_type_path, name)
    require(
        name in _KNOWN,
        f"--prompt-type {name} is not known without MindSpeed's templates.json as "
        f"--prompt-type-path; {suggestion(name, _KNOWN)}",
    )
    return _KNOWN[name]


def _from_file(path: str, name: str) -> PromptType:
    text = read_text(path)
    try:
        templates = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--prompt-type-path {path} is not valid JSON ({error}); fix it") from None
    for template in templates if isinstance(templates, list) else ():
        if isinstance(template, dict) and template.get("name") == name:
            shares_eos = bool(template.get("efficient_eos"))
            match template:
                case {"replace_eos": True, "stop_words": [str(eos), *_]}:
                    return PromptType(shares_eos, eos)
            return PromptType(shares_eos)
    raise InputError(f"--prompt-type-path {path} lists no template named {name}; check both flags")
