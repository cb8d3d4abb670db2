"""Run folders, and loading and saving models."""

from jaxmodel.checkpoint.models import load, save

__all__ = ["load", "save"]
