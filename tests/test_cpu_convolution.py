"""The convolution's CPU forms against XLA's plain one, under every transformation."""

import os
import platform
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from co_jax.models import CPU_XLA_FLAGS
from co_jax.models.convolution import convolve

# Image shape, kernel size, output channels, stride, padding.
CASES = {
    "winograd": ((6, 8, 12, 64), 3, 65, 1, 1),
    "winograd in chunks": ((16, 32, 20, 32), 3, 33, 1, 1),
    "patches in chunks": ((12, 31, 30, 17), 3, 4, 2, 1),
    "wide but not tiled by 4": ((6, 10, 9, 64), 3, 64, 1, 1),
    "stem": ((2, 8, 8, 3), 3, 16, 1, 1),
    "narrow 3x3 stride 2": ((2, 8, 7, 4), 3, 5, 2, 1),
    "wide 3x3 stride 2": ((2, 7, 8, 17), 3, 18, 2, 1),
    "narrow 1x1 stride 2": ((2, 8, 5, 4), 1, 5, 2, 0),
    "wide 1x1 stride 2": ((2, 5, 8, 17), 1, 18, 2, 0),
    "1x1": ((2, 4, 4, 16), 1, 32, 1, 0),
    "narrow 4x4 stride 2": ((2, 12, 9, 1), 4, 16, 2, 1),
    "wide 4x4 stride 2": ((2, 9, 6, 17), 4, 3, 2, 1),
    "pixels left over": ((1, 9, 10, 2), 2, 3, 3, 0),
    "padding beyond the kernel": ((1, 5, 4, 17), 2, 3, 3, 4),
    "one pixel": ((3, 1, 1, 20), 3, 20, 2, 1),
}
EACH_FORM = ["winograd", "stem", "wide 3x3 stride 2", "narrow 4x4 stride 2"]


def plain(image, kernel, stride, padding):
    return lax.conv_general_dilated(
        image, kernel, (stride,) * 2, [(padding,) * 2] * 2, None, None, ("NHWC", "HWIO", "NHWC")
    )


def problem(name):
    """Our convolution, the plain one, and their arguments."""
    shape, size, features, stride, padding = CASES[name]
    random = np.random.default_rng(0)
    image = random.standard_normal(shape, np.float32)
    kernel = random.standard_normal((size, size, shape[3], features), np.float32)
    kernel /= size * shape[3] ** 0.5
    ours, theirs = (partial(f, stride=stride, padding=padding) for f in (convolve, plain))
    return ours, theirs, image, kernel


def with_gradients(conv):
    def run(image, kernel):
        output, pull_back = jax.vjp(conv, image, kernel)
        return output, *pull_back(jnp.sin(output))

    return run


def assert_close(found, expected, tolerance=5e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.float64(a), np.float64(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def assert_agree(name, transform):
    ours, theirs, *arguments = problem(name)
    assert_close(jax.jit(transform(ours))(*arguments), jax.jit(transform(theirs))(*arguments))


@pytest.mark.parametrize("name", CASES)
def test_output_and_both_gradients(name):
    assert_agree(name, with_gradients)


def test_without_jit():
    ours, theirs, *arguments = problem("stem")
    with jax.disable_jit():
        assert_close(with_gradients(ours)(*arguments), with_gradients(theirs)(*arguments))


@pytest.mark.parametrize("name", ["winograd", "narrow 4x4 stride 2"])
def test_second_derivatives(name):
    def transform(conv):
        def penalty(image, kernel):
            return sum(jnp.sum(x**2) for x in with_gradients(conv)(image, kernel))

        return jax.grad(penalty, (0, 1))

    assert_agree(name, transform)


def test_forward_mode():
    assert_agree("stem", lambda conv: lambda x, w: jax.jvp(conv, (x, w), (x**2, w**2)))


@pytest.mark.parametrize("axes", [(2, None), (None, 1), (0, 4)])
def test_vmap(axes):
    def transform(conv):
        def run(*arguments):
            stacked = [
                x if axis is None else jnp.stack([x, x**2, -x], axis)
                for x, axis in zip(arguments, axes, strict=True)
            ]
            return jax.vmap(with_gradients(conv), axes)(*stacked)

        return run

    assert_agree("narrow 3x3 stride 2", transform)


def test_bfloat16_is_rounded_only_once():
    ours, theirs, *arguments = problem("winograd")
    halves = [jnp.bfloat16(x) for x in arguments]
    exact = theirs(*map(jnp.float32, halves))
    assert_close(jax.jit(ours)(*halves), jnp.bfloat16(exact), tolerance=2**-7)


def test_a_nan_stays_in_its_own_image():
    ours, _, image, kernel = problem("winograd")
    image[0, 0, 0, 0] = np.nan
    output = jax.jit(ours)(image, kernel)
    assert np.isnan(output[0]).any()
    assert np.isfinite(output[1:]).all()


@pytest.mark.parametrize("name", EACH_FORM[1:])
def test_loops_hold_only_the_layout_that_has_fast_kernels(name):
    ours, _, *arguments = problem(name)

    def loop(image, kernel):
        return lax.fori_loop(0, 3, lambda _, x: with_gradients(ours)(*x)[1:], (image, kernel))

    text = jax.jit(loop).lower(*arguments).compile().as_text()
    is_products_only = arguments[0].shape[3] <= 4
    layouts = set(re.findall(r"dim_labels=([\w>-]+)", text))
    assert layouts == (set() if is_products_only else {"b01f_01io->b01f"})
    assert "lhs_dilate" not in text
    assert "rhs_reversal" not in text


def exported(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("name", ["winograd", "wide 3x3 stride 2"])
def test_accelerators_get_the_plain_convolutions(name, precision, platform):
    ours, theirs, *arguments = problem(name)

    def lowered(conv):
        function = jax.default_matmul_precision(precision)(with_gradients(conv))
        return exported(function, platform, *arguments)

    def convolutions(text):
        return sorted(re.findall(r"stablehlo.convolution\(.*?\) (.*) loc", text))

    text = lowered(ours)
    assert len(convolutions(text)) == 3
    assert convolutions(text) == convolutions(lowered(theirs))
    assert ("HIGHEST" in text) == (precision == "highest")
    assert "optimization_barrier" not in text


def test_an_input_gradient_computes_no_kernel_gradient():
    ours, _, image, kernel = problem("stem")
    gradient = jax.grad(lambda image, kernel: jnp.sum(ours(image, kernel) ** 2))
    assert exported(gradient, "cuda", image, kernel).count("stablehlo.convolution") == 2


def check_on_two_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    assert mesh.size == 2
    by_batch, whole = jax.P("data"), jax.P()
    for name in ["winograd in chunks", "patches in chunks", *EACH_FORM]:
        ours, theirs, image, kernel = problem(name)
        expected = jax.jit(with_gradients(theirs))(image, kernel)
        image = jax.device_put(image, jax.NamedSharding(mesh, by_batch))
        compiled = jax.jit(with_gradients(ours)).lower(image, kernel).compile()
        assert_close(compiled(image, kernel), expected)
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())

    specs = {"in_specs": (by_batch, whole), "out_specs": (by_batch, by_batch, whole)}
    by_hand = jax.shard_map(with_gradients(ours), mesh=mesh, **specs)
    assert_close(jax.jit(by_hand)(image, kernel), expected)


def test_sharded_batches_stay_apart_under_the_tuned_settings():
    code = (
        "import co_jax.models; co_jax.models.keep_freed_memory();"
        f"import {__name__} as tests; tests.check_on_two_devices()"
    )
    flags = " ".join([*CPU_XLA_FLAGS, "--xla_force_host_platform_device_count=2"])
    environment = {**os.environ, "XLA_FLAGS": flags}
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)


FAULTS_OF_TWO_BLOCKS = """
import ctypes, resource, co_jax.models
co_jax.models.keep_freed_memory()
libc, size = ctypes.CDLL(None), 3 * 2**30
libc.malloc.restype = ctypes.c_void_p
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    block = libc.malloc(ctypes.c_size_t(size))
    for offset in range(0, size, size // 64):
        ctypes.memset(block + offset, 1, 1)
    libc.free(ctypes.c_void_p(block))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The setting is glibc's.")
def test_scratch_memory_of_gigabytes_is_not_faulted_in_again():
    printed = subprocess.check_output([sys.executable, "-c", FAULTS_OF_TWO_BLOCKS])
    first, second = map(int, printed.split())
    assert second < 16 and first >= 60
