"""Distilling an attention model into a Mamba2 hybrid, with a loss of your own in our step.

The student swaps one attention layer for Mamba2, and starts with all the teacher's other weights.
For a real teacher, use `jaxmodel.load(source)`, and text in place of random tokens.
"""

import jax
import numpy as np
import optax
from flax import nnx

import jaxmodel
from jaxmodel import train
from jaxmodel.config import RunConfig

TEACHER = jaxmodel.ModelConfig(
    pattern="*-*-", hidden_size=32, vocab_size=16, attention={"heads": 2}, init={"std": 0.2}
)
RUN = RunConfig(
    model=TEACHER.replace(pattern="M-*-", mamba2={"head_dim": 16, "d_state": 8}),
    train={"steps": 100, "batch_size": 16, "seq_len": 12},
    optimizer={"lr": 1e-2},
)


def divergence(
    student: jaxmodel.Model, batch: dict, key: jax.Array, *, train: bool, remat: str, **_: object
) -> tuple[jax.Array, dict]:
    """The KL divergence from the teacher for each token, in the form of `jaxmodel.loss`."""
    logits = student(batch["tokens"], train=train, key=key, remat=remat).logits
    each = optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(batch["teacher"]))
    return each.mean(), {"agreement": (logits.argmax(-1) == batch["teacher"].argmax(-1)).mean()}


def main() -> list[float]:
    teacher = jaxmodel.Model(TEACHER, rngs=nnx.Rngs(0))
    student = jaxmodel.Model(RUN.model, rngs=nnx.Rngs(1))
    weights = student.weights()
    weights.update({name: w for name, w in teacher.weights().items() if name in weights})

    state, step = train.init_state(RUN, model=student), train.make_train_step(RUN, loss=divergence)
    rng, losses = np.random.default_rng(0), []
    for _ in range(RUN.train.steps):
        tokens = rng.integers(TEACHER.vocab_size, size=(RUN.train.batch_size, RUN.train.seq_len))
        state, metrics = step(state, {"tokens": tokens, "teacher": teacher(tokens).logits})
        losses.append(float(metrics["loss"]))
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"KL divergence {losses[0]:.3f} -> {losses[-1]:.3f}")
