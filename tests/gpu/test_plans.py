"""Each check fires on a planted fault, and the figures are those of closed forms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu.h100 import Program, compiling

IMAGES = jax.ShapeDtypeStruct((64, 32, 32, 16), jnp.bfloat16)
KERNEL = jax.ShapeDtypeStruct((3, 3, 16, 48), jnp.bfloat16)
ELEMENTS = 64 * 32 * 32 * 16


def planned(function, **options):
    options = {"xla_gpu_deterministic_ops": True} | options
    with compiling() as plans:
        Program(function, compiler_options=options).lower(IMAGES, KERNEL)
    return plans[0]


def convolve(images, kernel):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def pooling_gradient(images, _):
    return jax.grad(lambda x: jnp.sum(nn.max_pool(x, (3, 3), (2, 2), "SAME") ** 2))(images)


def image_by_image(images, _):
    return jax.lax.scan(lambda last, image: (jnp.tanh(last + image),) * 2, images[0], images)


PLANTED = {
    "A sort": pooling_gradient,
    "A serial loop of 64 rounds": image_by_image,
    "A float32 convolution": lambda *both: convolve(*map(jnp.float32, both)),
    "plans 69 GB": lambda images, _: jnp.broadcast_to(images, (32768, *images.shape)),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found(fault):
    (found,) = planned(PLANTED[fault]).faults(is_bfloat16=True)
    assert fault in found


@pytest.mark.parametrize(
    "call", [lambda x: jax.pure_callback(np.tanh, IMAGES, x), lambda x: jax.debug.print("{}", x)]
)
def test_a_host_callback_is_found(call):
    with pytest.raises(AssertionError, match="A host callback"):
        planned(lambda images, _: call(images))


def test_a_sort_by_a_library_is_found():
    (found,) = planned(lambda images, _: jnp.sort(images.ravel().astype(jnp.int32))).faults()
    assert f"A sort of {ELEMENTS:,}" in found


def test_a_programs_options_reach_the_compiler_and_its_error_comes_back():
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_no_such_option"):
        planned(convolve, xla_gpu_no_such_option=True)


def test_a_loop_of_passes_is_no_fault_and_counts_each_round():
    def passes(images, kernel):
        return jax.lax.fori_loop(0, 50, lambda _, x: convolve(x, kernel[..., :16]), images)

    plan = planned(passes)
    assert not [*plan.faults(is_bfloat16=True)]
    assert plan.figures()[2] * 1e12 == pytest.approx(50 * 2 * ELEMENTS * 9 * 16)


def test_a_convolution_and_its_two_gradients_have_equal_flops():
    def three(images, kernel):
        output, pull_back = jax.vjp(convolve, images, kernel)
        return pull_back(output)

    flops = [kernel.flops for kernel in planned(three).kernels if kernel.flops]
    assert flops == [2 * ELEMENTS * 9 * 48] * 3


@pytest.mark.parametrize("rows", [64, 8])
def test_a_fused_kernel_moves_what_it_reads_and_writes(rows):
    plan = planned(lambda images, _: jnp.tanh(2 * images)[:rows] + 1)
    moved = 2 * 2 * ELEMENTS * rows / 64
    assert plan.figures() == pytest.approx([1, moved / 1e9, 0, moved / 3e9])
