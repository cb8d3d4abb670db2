"""Rotary position embeddings. The variants are configs; see `jaxmodel.config.RopeConfig`."""

from jaxmodel.rope.rotation import apply_rope

__all__ = ["apply_rope"]
