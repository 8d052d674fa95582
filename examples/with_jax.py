"""python examples/with_jax.py"""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tiny

from checkpace.integrations.orbax import SavePolicy

flags = tiny.flags("runs/jax")
data = jnp.array(tiny.sentences())
shapes = {"embed": (tiny.VOCABULARY, tiny.WIDTH), "head": (2 * tiny.WIDTH, tiny.VOCABULARY)}
weights = {
    name: 0.1 * jax.random.normal(jax.random.key(0), shape) for name, shape in shapes.items()
}


def loss_of(weights, tokens):
    """Predicts each token from the two before it."""
    embedded = weights["embed"][tokens]
    hidden = jnp.tanh(jnp.concatenate([embedded[:, :-2], embedded[:, 1:-1]], -1))
    scores = jax.nn.log_softmax(hidden @ weights["head"])
    return -jnp.take_along_axis(scores, tokens[:, 2:, None], -1).mean()


@jax.jit
def train(weights, step):
    tokens = jax.random.choice(jax.random.key(step), data, (64,))
    loss, slopes = jax.value_and_grad(loss_of)(weights, tokens)
    return jax.tree.map(lambda weight, slope: weight - slope, weights, slopes), loss


with SavePolicy(flags.folder, every=flags.every) as policy:
    if (start := policy.latest()) is not None:
        weights = policy.manager.restore(start, args=ocp.args.StandardRestore(weights))
    for step in range((start or 0) + 1, flags.steps + 1):
        weights, loss = train(weights, step)
        policy.record(loss=loss)
        policy.manager.save(step, args=ocp.args.StandardSave(weights), force=step == flags.steps)
        if step % 50 == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)

print("weights", tiny.digest(map(np.asarray, jax.tree.leaves(weights))))
