"""Layers that multiply in 8 bits, against the same products in higher precision."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.steps import prepare_run
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.matmul_8bit import by_tensor_cores, int8_weight_limit, matmul_8bit
from tunerd_trainer.models.quantization import PackedLinear
from tunerd_trainer.models.weight_formats import PACKERS

NAMES = ["int8-w8a8", "fp8-w8a8"]


def error(ours, theirs):
    return ((ours.double() - theirs).norm() / theirs.norm()).item()


def layers(name, dtype=torch.float32, width=256):
    torch.manual_seed(0)
    linear = nn.Linear(width, 72, dtype=dtype).requires_grad_(False)
    return PackedLinear(linear, PACKERS[name], HOST), linear.double()


def both_passes(layer, inputs, gradient):
    outputs = layer(inputs := inputs.detach().requires_grad_())
    return outputs, torch.autograd.grad(outputs, inputs, gradient.to(outputs.dtype))[0]


@pytest.mark.parametrize(("name", "limit"), [("int8-w8a8", 0.02), ("fp8-w8a8", 0.05)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [256, 48])
def test_both_passes_are_close_to_exact_for_tokens_of_any_size(name, limit, dtype, width):
    ours, exact = layers(name, dtype, width)
    sizes = torch.logspace(-2, 2, 9)[:, None]
    inputs, gradient = ((sizes * torch.randn(3, 9, side)).to(dtype) for side in (width, 72))

    results = zip(both_passes(ours, inputs, gradient), both_passes(exact, inputs.double(), gradient), strict=True)

    for mine, theirs in results:
        assert mine.dtype == dtype
        assert max(error(mine[:, token], theirs[:, token]) for token in range(9)) < limit


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_no_bit_of_either_pass(name, dtype):
    layer, inputs, gradient = layers(name, dtype)[0], torch.randn(9, 256, dtype=dtype), torch.randn(9, 72)

    with torch.autocast("cpu", dtype):
        results = both_passes(layer, inputs, gradient)

    assert all(map(torch.equal, results, both_passes(layer, inputs, gradient)))


def test_an_outlier_channel_does_not_drown_the_others():
    ours, exact = layers("int8-w8a8")
    inputs = torch.randn(64, 256)
    inputs[:, 7], exact.weight[:, 7] = 100, 0  # As in pretrained models, the weights make little of it.
    ours = PackedLinear(exact.float(), PACKERS["int8-w8a8"], HOST)
    step = inputs.abs().amax(1, keepdim=True) / 127

    unrotated = error(exact((inputs / step).round() * step), exact(inputs))

    assert error(ours(inputs[:, :]), exact(inputs)) < 0.7 * unrotated


@pytest.mark.parametrize("name", NAMES)
def test_a_token_that_overflowed_stays_not_finite_and_spoils_no_other(name):
    layer, inputs, gradient = layers(name)[0], torch.randn(4, 256), torch.randn(4, 72)
    inputs[0, 3], gradient[0, 3], inputs[1, 3], gradient[1, 3] = torch.inf, torch.inf, torch.nan, torch.nan
    inputs[2], gradient[2] = 0, 0

    for result in both_passes(layer, inputs, gradient):
        assert result.isfinite().all(1).tolist() == [False, False, True, True]


@pytest.mark.parametrize("transposed", [True, False])
def test_the_int8_product_is_exact_at_the_extremes(transposed):
    torch.manual_seed(0)
    rows, weight = (torch.randn(shape).sign() for shape in ((5, 96), (96, 96)))
    rows, weight = (127 * rows).to(torch.int8), (int8_weight_limit(HOST) * weight).to(torch.int8)

    assert torch.equal(
        matmul_8bit(rows, weight, transposed).long(), rows.long() @ (weight.T if transposed else weight).long()
    )


class CublasLimits(TorchDispatchMode):
    """The checks of torch's CUDA kernels, and the only layout that every card supports."""

    products = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (torch.ops.aten._int_mm, torch.ops.aten._scaled_mm):
            left, right = args[:2]
            assert len(left) > 16
            assert all(side % (16 if left.is_floating_point() else 8) == 0 for side in right.shape)
            assert left.is_contiguous()
            assert right.T.is_contiguous()
            self.products += 1
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize(("height", "depth", "width"), [(1, 64, 48), (16, 20, 64), (17, 64, 3), (77, 32, 32)])
def test_a_product_of_any_shape_reaches_cuda_within_its_limits(height, depth, width, dtype):
    rows, weight = (torch.randint(-8, 9, shape).to(dtype) for shape in ((height, depth), (depth, width)))

    with CublasLimits() as limits:
        product = by_tensor_cores(rows, weight.T)

    assert limits.products == 1
    assert torch.equal(product.float(), rows.float() @ weight.float())


@pytest.mark.parametrize("name", NAMES)
def test_a_samples_result_does_not_depend_on_its_microbatch(name):
    layer, inputs, gradient = layers(name)[0], torch.randn(2, 20, 256), torch.randn(2, 20, 72)
    inputs[1], gradient[1] = 1000 * inputs[1], 1000 * gradient[1]

    together, alone = both_passes(layer, inputs, gradient), both_passes(layer, inputs[:1], gradient[:1])

    torch.testing.assert_close([each[:1] for each in together], list(alone))


@pytest.mark.full_unless(family=["flux"])
def test_an_adapters_gradient_is_close_to_the_unquantized_one_in_any_microbatch(family, make_spec, tmp_path):
    prepared = prepare_run(make_spec("batch_size=4", "microbatch_size=4", family=family), tmp_path)

    def gradient(quantization, size):
        prepared.spec.model.quantization, prepared.spec.microbatch_size = quantization, size
        compute_gradient(state := prepared.load_state(), prepared.batch())
        return torch.cat([each.flatten() for each in state.distribution.gradients()])

    exact, whole, split = gradient("none", 4), gradient("int8-w8a8", 4), gradient("int8-w8a8", 1)

    print(f"{family}: {error(whole, exact):.1e} from exact; {error(split, whole):.1e} between microbatch sizes")
    assert error(split, whole) < error(whole, exact) < 0.08
