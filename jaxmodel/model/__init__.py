"""The layer, the stack, the language model, its loss and generation."""

from jaxmodel.model.language import Model, Output
from jaxmodel.model.objective import loss
from jaxmodel.model.stack import Stack

__all__ = ["Model", "Output", "Stack", "loss"]
