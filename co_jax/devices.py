"""The devices and processes that a run spans."""

import contextlib
import contextvars
import importlib.util
import itertools
import os
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache as jax_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from co_jax import compilation_cache, hardware, host, signals
from co_jax.errors import require
from co_jax.host import usable_cores
from co_jax.models import CPU_XLA_FLAGS, keep_freed_memory
from co_jax.models.cpu import CPU_OPTIONS
from co_jax.terminal import say
from co_jax.types import PyTree

_ASSIGNED: contextvars.ContextVar[Sequence[jax.Device]] = contextvars.ContextVar(
    "devices", default=()
)


def configure() -> None:
    """Tunes the whole process for good, as the commands do. Call it before JAX computes.

    JAX then caches what it compiles on disk, also outside our calls, and on a CPU training is
    faster, as the process keeps the memory that it has used.
    """
    keep_freed_memory()
    if _knows_cpu_options():
        flags = os.environ.get("XLA_FLAGS", "").split()
        os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys([*CPU_XLA_FLAGS, *flags]))
    compilation_cache.enable()


def _knows_cpu_options() -> bool:
    """XLA aborts on a flag that it does not know, so a later one, or a TPU's own, gets none."""
    return jax.__version_info__ < (0, 13) and not importlib.util.find_spec("libtpu")


def connect(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the other hosts of one run. With no arguments JAX finds them, as on a TPU pod."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=None if coordinator else host.gpus_of_this_task(os.environ),
        coordinator_bind_address=_bind_address(coordinator) if process_id == 0 else None,
        cluster_detection_method="deactivate" if coordinator else None,
    )
    signals.remember_sigterm()  # a host that died of it would leave the others waiting
    _agree_on_cache()


def _bind_address(coordinator: str | None) -> str | None:
    """None is every interface. On Debian a host's own name means 127.0.1.1 to that host alone."""
    host = (coordinator or "").rpartition(":")[0]
    with contextlib.suppress(OSError):
        found = socket.gethostbyname(host)
        if found.startswith("127.") and host not in (found, "localhost"):
            return None
    return coordinator


def _agree_on_cache() -> None:
    """Only the leader writes the cache. Alone with it, it would skip what the others compile.

    That saves no time, and GPUs, which share out their autotuning, would wait for each other.
    """
    if jax.default_backend() == "cpu":
        # Each host has keys of its own, and a cached program hangs beside a newly compiled one.
        jax.config.update("jax_enable_compilation_cache", False)
    folder = compilation_cache.folder()
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return
    jax.config.update("jax_enable_compilation_cache", False)
    # The mark is there before the others hear its name.
    name = np.frombuffer(uuid.uuid4().bytes, np.uint8)
    with contextlib.suppress(OSError):
        if is_leader():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, bytes(name).hex()).touch()
    mark = Path(folder, bytes(np.asarray(from_leader(name), np.uint8)).hex())
    is_shared = not in_any_process(not os.access(mark, os.R_OK))
    if is_leader():
        with contextlib.suppress(OSError):
            mark.unlink()
        if not is_shared:
            say("The hosts share no JAX_COMPILATION_CACHE_DIR, so each start compiles anew.")
    jax.config.update("jax_enable_compilation_cache", is_shared)
    jax_cache.reset_cache()


@contextlib.contextmanager
def assigned(chosen: Sequence[jax.Device]) -> Iterator[None]:
    """Gives this thread's runs only these devices."""
    token = _ASSIGNED.set(chosen)
    try:
        with jax.default_device(chosen[0]):
            yield
    finally:
        _ASSIGNED.reset(token)


def local() -> Sequence[jax.Device]:
    return _ASSIGNED.get() or jax.local_devices()


def describe() -> str:
    """The devices, and for a CPU its usable cores, since they decide how sums are split."""
    text = f"{mesh().size} x {jax.devices()[0].device_kind}"
    if jax.default_backend() != "cpu":
        return text
    path = ", on the accelerator's code path" if hardware.is_accelerator() else ""
    return f"{text} (cores: {usable_cores()}{path})"


def announce() -> None:
    say(f"Computing on {describe()}.")


def is_leader() -> bool:
    """Whether this is the one process that reads and writes the run folder."""
    return jax.process_index() == 0


def from_leader(tree: PyTree) -> PyTree:
    """The leader's value, in every process."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def largest(*values: int) -> list[int]:
    """The largest of each value over all processes, so that they decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def in_any_process(condition: bool) -> bool:
    return bool(largest(condition)[0])


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """Ends every process if the block fails in one, which would otherwise leave them waiting."""
    try:
        yield
    except Exception:
        in_any_process(True)
        raise
    require(not in_any_process(False), "Another process of this run failed. See its output.")


def mesh() -> Mesh:
    return Mesh(np.array(_ASSIGNED.get() or jax.devices()), ("data",))


def everywhere() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_image() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def replicate(tree: PyTree) -> PyTree:
    def place(value: Any) -> jax.Array:
        # A copy of its own: the CPU backend would otherwise donate the caller's memory.
        array = np.array(value)
        return jax.make_array_from_callback(array.shape, everywhere(), array.__getitem__)

    return jax.tree.map(place, tree)


def split_by_image(tree: PyTree) -> PyTree:
    """Inside `jit`, spreads a batch over all devices."""
    return jax.lax.with_sharding_constraint(tree, by_image()) if mesh().size > 1 else tree


def abstract(tree: PyTree) -> PyTree:
    """Stands in for arrays that are on every device, to compile for them before they exist."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere()), tree
    )


def compile_side_by_side(*programs: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Each compiles in a thread while the next is traced. Their `jit` functions then find them."""
    with ThreadPoolExecutor() as threads:
        begun = [threads.submit(each.compile) for each in itertools.chain(*programs)]
        return [compiled.result() for compiled in begun]


def planned_bytes(program: jax.stages.Compiled) -> int:
    """The memory that it takes on one device, as the compiler plans it; 0 if that is not told."""
    plan = program.memory_analysis()
    if plan is None:
        return 0
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def jit(function: Callable[..., Any], deterministic: bool, **options: Any) -> Any:
    """`jax.jit` with results on every device."""
    return jax.jit(
        function, out_shardings=everywhere(), compiler_options=kernels(deterministic), **options
    )


def kernels(deterministic: bool) -> dict[str, Any]:
    """Compiler options. Each suits one kind of device, and all get them, so tests take its path.

    The CPU's are given here too, so that a call computes as a command does without `configure`.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    for_cpus = {name: value for name, value in CPU_OPTIONS.items() if name not in flags}
    return {"xla_gpu_deterministic_ops": deterministic} | (for_cpus if _knows_cpu_options() else {})
