"""Megatron-LM and MindSpeed: their launch flags as configs, and their checkpoints."""

from jaxmodel.formats.megatron.model import model_config
from jaxmodel.formats.megatron.rope import rope_config
from jaxmodel.formats.megatron.run import run_config

__all__ = ["model_config", "rope_config", "run_config"]
