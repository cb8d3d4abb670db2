"""Instruction files in MindSpeed's layout."""

from tests.data.helpers import write_pair

NO_LOSS = -100


def sample(*turns):
    """The ids, labels and attention mask of a prompt, its answer, the next prompt and so on."""
    ids = [token for turn in turns for token in turn]
    labels = [token if n % 2 else NO_LOSS for n, turn in enumerate(turns) for token in turn]
    return ids, labels, [1] * len(ids)


def packed(samples, length, *, neat=True, pad=0):
    """One row of these samples. Neat packing numbers them in the mask, and gives padding a 0."""
    ids, labels = ([token for one in samples for token in one[field]] for field in (0, 1))
    numbers = [n if neat else 1 for n, one in enumerate(samples, 1) for _ in one[0]]
    room = length - len(ids)
    return ids + [pad] * room, labels + [NO_LOSS] * room, numbers + [int(not neat)] * room


def write_instructions(prefix, samples):
    fields = zip(("input_ids", "labels", "attention_mask"), zip(*samples, strict=True), strict=True)
    for field, sequences in fields:
        write_pair(prefix.with_name(f"{prefix.name}_packed_{field}_document"), sequences, "int32")
    return prefix
