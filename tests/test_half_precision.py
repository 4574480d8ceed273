"""PyTorch modules and images in half precision are evaluated in float32."""

import numpy as np
import pytest

import co_jax
from co_jax.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")
# The logits are ±(mean - 1/2). At this radius the second image is robust, and the third is not, by
# less than either half type can tell.
GREYS, LABELS, EPSILON = [0.75, 0.375, 0.625, 0.4375], [0, 1, 0, 1], 0.125
NUDGES = np.array([0, -2e-5, -2e-5, 0], np.float32)


def modules(torch, half):
    nn = torch.nn

    def linear():
        layer = nn.Linear(36, 2)
        layer.weight.data = torch.tensor([[1.0], [-1.0]]) * (torch.arange(36) < 32) / 32
        layer.bias.data = torch.tensor([-0.5, 0.5])
        return layer.to(half)

    class Casting(nn.Module):
        def __init__(self, cast):
            super().__init__()
            self.cast, self.layer = cast, linear()

        def forward(self, images):
            return self.layer(self.cast(images).flatten(1))

    class Holding(nn.Module):
        """With a tensor that is neither a parameter nor a buffer."""

        def __init__(self):
            super().__init__()
            self.layer, self.mixers = linear(), [torch.eye(2, dtype=half)]

        def forward(self, images):
            return self.layer(images.flatten(1)) @ self.mixers[0]

    class Autocasting(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, images):
            with torch.autocast("cpu", half):
                return self.layer(images.flatten(1))

    # PyTorch 2.16 no longer offers these, but its ScriptModule can still reach us.
    script, trace = torch.jit._script.script, torch.jit._trace.trace
    outside = torch.eye(6, dtype=half)
    method = torch.Tensor.half if half is torch.float16 else torch.Tensor.bfloat16
    legacy = torch.HalfTensor if half is torch.float16 else torch.BFloat16Tensor
    example, batch = torch.zeros(2, 1, 6, 6), [{0: torch.export.Dim.DYNAMIC}]
    return {
        "method": lambda: Casting(lambda x: method(x)),
        "to": lambda: Casting(lambda x: x.to(half)),
        "keyword": lambda: Casting(lambda x: torch.as_tensor(x, dtype=half)),
        "type": lambda: Casting(lambda x: x.type(legacy)),
        "mixed": lambda: nn.Sequential(nn.PReLU(), Casting(lambda x: x.to(half))),
        "attribute": Holding,
        "autocast": lambda: Autocasting(linear().float()),
        "autocast and cast": lambda: Autocasting(Casting(lambda x: x.to(half))),
        "closure": lambda: Casting(lambda x: x.to(half) @ outside),
        "weight_norm": lambda: nn.Sequential(
            nn.Flatten(), nn.utils.weight_norm(linear(), dim=None)
        ),
        "script": lambda: script(nn.Sequential(nn.Flatten(), linear())),
        "exported": lambda: torch.export.export(
            Casting(lambda x: x.to(half)), (example,), dynamic_shapes=batch
        ).module(),
        "traced cast": lambda: trace(Casting(lambda x: x.to(half)), example),
        "traced autocast": lambda: trace(Autocasting(linear().float()), example, check_trace=False),
    }


def greys(torch, nudges=NUDGES):
    return (torch.tensor(GREYS) + torch.tensor(nudges)).view(4, 1, 1, 1).repeat(1, 1, 6, 6)


def evaluate(module, images, epsilon=EPSILON, **options):
    return co_jax.evaluate(
        module, images, LABELS, epsilon, attacks="fgsm", progress=False, **options
    )


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "form",
    [
        *("method", "to", "keyword", "type", "mixed", "attribute", "weight_norm", "script"),
        *("exported", "autocast", "autocast and cast"),
    ],
)
def test_no_pixel_is_rounded_and_the_module_stays_as_it_was(torch, form, half):
    module = modules(torch, getattr(torch, half))[form]()
    types = [each.dtype for each in module.parameters()]
    for precision in ("float32", "bfloat16"):
        result = evaluate(module, greys(torch), search_precision=precision)
        assert (result.accuracy["clean"], result.robust.tolist()) == (1, [True, True, False, False])
    assert [each.dtype for each in module.parameters()] == types


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_images_in_half_precision(torch, half):
    dtype = getattr(torch, half)
    result = evaluate(modules(torch, dtype)["to"](), greys(torch, 0.0).to(dtype), 0.1)
    assert result.robust.tolist() == [True, True, True, False]
    np.testing.assert_allclose(result.adversarial.images[0, 0, :5], 0.5375, atol=1e-7)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_tensor_outside_the_module_is_refused(torch, half):
    with pytest.raises(UserError, match="Make tensors outside the module float32"):
        evaluate(modules(torch, getattr(torch, half))["closure"](), greys(torch))


@pytest.mark.parametrize("form", ["traced cast", "traced autocast"])
def test_torchscript_that_is_fixed_in_half_precision_is_refused(torch, form):
    with pytest.raises(UserError, match="trace it in float32"):
        evaluate(modules(torch, torch.float16)[form](), greys(torch))
