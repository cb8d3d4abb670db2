"""DPO (arXiv 2305.18290) with LoRA, in a Flax loop on a ("data", "model") mesh of your own.

The preferred answers count up from their prompt's last token, and the rejected ones are random.
For a real model, use `jaxmodel.load(source, mesh=...)` as the reference.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmodel
from jaxmodel.config import LoraConfig, Tuning

CONFIG = jaxmodel.ModelConfig(
    pattern="M-*-",
    hidden_size=32,
    vocab_size=16,
    mamba2={"head_dim": 16, "d_state": 8, "groups": 2},
    attention={"heads": 2},
    init={"std": 0.2},
)
PROMPT, ANSWER, BETA = 4, 4, 0.1


def pairs(rng: np.random.Generator, count: int = 16) -> tuple[jax.Array, jax.Array]:
    rejected = rng.integers(CONFIG.vocab_size, size=(count, PROMPT + ANSWER))
    chosen = rejected.copy()
    chosen[:, PROMPT:] = (chosen[:, [PROMPT - 1]] + 1 + np.arange(ANSWER)) % CONFIG.vocab_size
    return jax.device_put((chosen, rejected), jax.P("data"))


def answer_log_prob(model: jaxmodel.Model, tokens: jax.Array) -> jax.Array:
    hidden = model(tokens, logits="none", remat="full").hidden
    return model.log_probs(hidden[:, PROMPT - 1 : -1], tokens[:, PROMPT:]).sum(1)


@nnx.jit
def step(
    policy: jaxmodel.Model, reference: jaxmodel.Model, optimizer: nnx.Optimizer, batch: tuple
) -> jax.Array:
    def objective(policy: jaxmodel.Model) -> tuple[jax.Array, jax.Array]:
        chosen, rejected = (
            answer_log_prob(policy, x) - answer_log_prob(reference, x) for x in batch
        )
        margin = BETA * (chosen - rejected)
        return -jax.nn.log_sigmoid(margin).mean(), jnp.mean(margin)

    gradients, margin = nnx.grad(objective, has_aux=True)(policy)
    optimizer.update(policy, gradients)
    return margin


def main() -> list[float]:
    own_mesh, rng = jax.make_mesh((2, 2), ("data", "model")), np.random.default_rng(0)
    with jax.set_mesh(own_mesh):
        mesh = jaxmodel.adopt_mesh(own_mesh, dp="data", tp="model")
        reference = jaxmodel.Model(CONFIG, rngs=nnx.Rngs(0), mesh=mesh)
        # The frozen weights are the reference's own arrays, so only the adapters take memory.
        policy = reference.with_tuning(Tuning(lora=LoraConfig(rank=8)), rngs=nnx.Rngs(1))
        optimizer = nnx.Optimizer(policy, optax.adam(1e-2), wrt=nnx.Param)
        return [float(step(policy, reference, optimizer, pairs(rng))) for _ in range(60)]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    margins = main()
    print(f"preference margin {margins[0]:.3f} -> {margins[-1]:.3f}")
