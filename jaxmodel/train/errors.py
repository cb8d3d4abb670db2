"""The errors that stop a run."""

from jaxmodel.support.errors import InputError


class TrainingError(RuntimeError):
    """A run had to stop, and its last good checkpoint is intact. The message is one line."""


class CannotResume(InputError):
    """The run in `folder` does not match the config. A command may reword the advice."""

    def __init__(self, folder: object, cause: str, *, phase: bool = False) -> None:
        """With `phase`, the change is one that a new phase may make."""
        super().__init__(
            f"cannot resume {folder}: {cause}; undo that, or start a new run in another folder, "
            f"from these weights with --init {folder}"
            + f", or with its step and moments too, with --from {folder}"
            * phase
        )
        self.folder, self.cause = folder, cause
