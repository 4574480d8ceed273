"""Runs the product as if on H100s: XLA's GPU compiler gets each of its programs, and none runs.

A call of one returns zeros, on simulated CPUs that stand for the GPUs. So the product's own host
code decides what is compiled, with which options and for which shapes.
"""

import contextlib
import functools
import os
import sys

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.gpu.plans import MEMORY, Plan

TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072
}
"""
# The kernels are never run, so their machine code need not be tuned.
QUICKLY = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}

real_jit, real_eval_shape = jax.jit, jax.eval_shape
real_constraint = jax.lax.with_sharding_constraint
sessions = []  # the current one, if any
compiled = {}  # by the program's text and options


class Enough(BaseException):
    """Ends the product's work, and is none of the errors that it handles."""


def install():
    """Before the product is imported, since it calls `jax.jit` as it is."""

    def jit(function, **options):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("co_jax.")
        return (Program if is_ours else real_jit)(function, **options)

    def eval_shape(function, *arguments, **named):  # JAX knows its own jitted functions
        function = function.jitted if isinstance(function, Program) else function
        arguments, named = on_gpus((arguments, named))
        return real_eval_shape(function, *arguments, **named)

    assert "co_jax" not in sys.modules
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit, jax.eval_shape, jax.default_backend = jit, eval_shape, lambda: "gpu"
    jax.lax.with_sharding_constraint = lambda tree, to: real_constraint(tree, moved(to, gpus()))

    from co_jax import hardware

    hardware.device_memory = lambda: MEMORY


@functools.cache
def gpus():
    return topologies.get_topology_desc("", "cuda", target_config=TARGET, topology="1x1x4").devices


def moved(tree, devices):
    """With each sharding in it on as many of these devices."""

    def move(leaf):
        if not isinstance(leaf, jax.sharding.Sharding):
            return leaf
        mesh = Mesh(np.array(devices[: leaf.num_devices]), ("data",))
        return NamedSharding(mesh, getattr(leaf, "spec", PartitionSpec()))

    return jax.tree.map(move, tree)


@contextlib.contextmanager
def compiling(count=1, until=None):
    """Gives a list of what the block compiles on `count` GPUs. It ends at the program `until`."""
    from co_jax import devices

    plans = []
    sessions.append((plans, until))
    try:
        with devices.assigned(jax.devices()[:count]), contextlib.suppress(Enough):
            yield plans
    finally:
        sessions.pop()
        zeros.cache_clear()


class Program:
    """Stands in for a jitted function."""

    def __init__(self, function, **options):
        functools.update_wrapper(self, function)
        self.function, self.options, self.known = function, options, {}

    def __get__(self, instance, _):
        return functools.partial(self, instance)

    @functools.cached_property
    def jitted(self):
        return real_jit(self.function, **moved(self.options, gpus()))

    def __call__(self, *arguments, **named):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, named))):
            return self.jitted(*arguments, **named)
        return self.lower(*arguments, **named).results()

    def trace(self, *arguments):
        return self.jitted.trace(*on_gpus(arguments))

    def lower(self, *arguments, **named):
        arguments, named = on_gpus((arguments, named))
        leaves, structure = jax.tree.flatten((arguments, named))
        if (key := (structure, *leaves)) not in self.known:
            try:
                self.known[key] = Lowered(self.jitted.lower(*arguments, **named), self.options)
            except RuntimeError as error:
                if "Unknown backend" in str(error):  # nothing else needs a live GPU to be lowered
                    raise AssertionError(f"A host callback in {self.function}") from error
                raise
        (plans, until), lowered = sessions[-1], self.known[key]
        if lowered.plan not in plans:
            plans.append(lowered.plan)
        if lowered.plan.name == until:
            raise Enough
        return lowered


def on_gpus(tree):
    """Its arrays' shapes, on the GPUs. One that has not been placed goes where the others are."""

    def sharding_of(leaf):
        return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)

    def abstract(leaf):
        if isinstance(leaf, jax.core.Tracer) or not hasattr(leaf, "dtype"):
            return leaf
        sharding = NamedSharding(mesh, getattr(sharding_of(leaf), "spec", PartitionSpec()))
        is_weak = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=is_weak)

    counts = [each.num_devices for each in map(sharding_of, jax.tree.leaves(tree)) if each]
    mesh = Mesh(np.array(gpus()[: max(counts, default=1)]), ("data",))
    return jax.tree.map(abstract, tree)


class Lowered:
    def __init__(self, lowered, options):
        options = options.get("compiler_options") or {}
        if (key := (lowered.as_text(), *options.items())) not in compiled:
            executable = lowered.compile(QUICKLY)
            compiled[key] = executable, Plan.of(executable, options)
        self.out_info, (self.executable, self.plan) = lowered.out_info, compiled[key]

    def compile(self):
        return self.executable

    def results(self):
        leaves, structure = jax.tree.flatten(self.out_info)
        shardings = jax.tree.leaves(self.executable.output_shardings)
        places = zip(leaves, shardings, strict=True)
        return structure.unflatten(zeros(leaf.shape, leaf.dtype, where) for leaf, where in places)


@functools.cache
def zeros(shape, dtype, sharding):
    """Shared, as nothing is really donated."""
    return jax.device_put(np.zeros(shape, dtype), moved(sharding, jax.devices()))
