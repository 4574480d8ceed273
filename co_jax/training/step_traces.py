"""The traces by which a run knows the user's code in it. They do not depend on the devices."""

import jax
import jax.numpy as jnp

from co_jax.data.batches import Examples
from co_jax.runs.formats import Traces
from co_jax.settings import as_key
from co_jax.traces import retrace, retrace_classifier, tracer_digest
from co_jax.training.step import Program, TrainingState
from co_jax.types import Array, Batch, PyTree

SEED = jax.ShapeDtypeStruct((), jnp.uint32)
RADIUS = jax.ShapeDtypeStruct((), jnp.float32)


def start_traces(program: Program, held_out: Examples) -> Traces:
    """An initialiser that draws from NumPy is another each time, and so cannot be known again."""
    first, again = (retrace((program, "start"), program.init, SEED, held_out) for _ in range(2))
    return {"tracer": tracer_digest()} | ({"initialiser": first} if first == again else {})


def step_traces(program: Program, state: TrainingState) -> Traces:
    def step(state: TrainingState, batch: Batch, seed: Array, epsilon: Array) -> PyTree:
        learner = program.learner(state, seed)
        return program.method.step(learner.key, learner, state.method, batch, epsilon)

    def attack(variables: PyTree, batch: Batch, seed: Array, epsilon: Array) -> PyTree:
        assert program.method.attack
        classifier = program.network.classifier(variables)
        return program.method.attack(jax.random.key(seed), classifier, batch, epsilon)

    batch = jax.eval_shape(program.blank_batch)
    model = retrace_classifier(program.network.classifier(state.variables), program.image_shape)
    if program.method.attack:  # the monitor compiles it too, and shares that between methods
        subject = as_key(program.method.attack), program.network, program.batch_shape
        retrace(subject, attack, state.variables, batch, SEED, RADIUS)
    return {"model": model, "training step": retrace(program, step, state, batch, SEED, RADIUS)}
