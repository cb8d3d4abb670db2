"""The error of a run whose input was good."""


class TrainingError(RuntimeError):
    """A run had to stop, and its last good checkpoint is intact. The message is one line."""
