"""BlackMamba (arXiv 2402.01771): its config and its checkpoints."""

from jaxmodel.formats.blackmamba.config import MambaConfig

__all__ = ["MambaConfig"]
