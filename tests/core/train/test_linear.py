import pytest
import torch

from rec.nn import linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("is_slice", [True, False])
def test_onednn_gives_the_values_and_gradients_of_double_precision(monkeypatch, bias, is_slice):
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    torch.manual_seed(0)
    layer, exact = linear.Linear(259, 130, bias), torch.nn.Linear(259, 130, bias).double()
    exact.load_state_dict(layer.state_dict())
    results = []
    wide = torch.randn(512, 300 if is_slice else 259)
    for each in (layer, exact):
        inputs = wide.to(each.weight.dtype, copy=True).requires_grad_()
        outputs = each(inputs[:, :259])
        assert ("OneDnn" in outputs.grad_fn.name()) == (each is layer)
        # The gradient of a sum is one number, seen at every place.
        (outputs.sum() if is_slice else outputs.square().sum()).backward()
        results.append([outputs, inputs.grad, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4, check_dtype=False)


def test_second_derivatives_and_function_transforms_are_those_of_torchs_layer(monkeypatch):
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    torch.manual_seed(0)
    layer, plain, inputs = linear.Linear(259, 130), torch.nn.Linear(259, 130), torch.randn(512, 259)
    plain.load_state_dict(layer.state_dict())

    def results(each):
        rows = inputs.clone().requires_grad_()
        (slope,) = torch.autograd.grad(each(rows).tanh().sum(), rows, create_graph=True)
        slope.square().mean().backward()
        return each.weight.grad, rows.grad, torch.func.grad(lambda rows: each(rows).tanh().sum())(inputs)

    torch.testing.assert_close(results(layer), results(plain), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("rows", "padded"), [(0, 0), (1, 64), (768, 768), (769, 832), (8193, 8704)])
def test_rows_are_padded_with_zeros_to_one_of_few_sizes(rows, padded):
    assert linear.pad_rows(torch.ones(rows, 1)).flatten().tolist() == [1] * rows + [0] * (padded - rows)
