"""Causal grouped-query attention."""

from jaxmodel.attention.module import Attention

__all__ = ["Attention"]
