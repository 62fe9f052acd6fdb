"""An expert layer in float64, and how far from it each element may lie."""

import math

import torch

from gemm_dispatch import Activation
from harness import formats
from harness.reference import describe_errors

FITTED_GELU_ERROR = 1e-5
HARDWARE_TANH_ERROR = 2**-11


def _normal_cdf(x):
    return torch.erfc(-x / math.sqrt(2)) / 2


def _tanh_cdf(x):
    return (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _silu(x, alpha=1):
    return x * torch.sigmoid(alpha * x)


def _situ(gate, up):
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)


FORMULAS = {
    "silu": lambda gate, up: gate * torch.sigmoid(gate) * up,
    "gelu": lambda gate, up: gate * _normal_cdf(gate) * up,
    "gelu_tanh": lambda gate, up: gate * _tanh_cdf(gate) * up,
    "relu2": lambda gate, up: gate.clamp(min=0) ** 2,
    "swiglu_oai": lambda gate, up: _silu(gate.clamp(max=7), 1.702) * (up.clamp(-7, 7) + 1),
}
RECORDS = {
    Activation("silu", alpha=1.5, limit=2, offset=-0.5): (
        lambda gate, up: _silu(gate.clamp(max=2), 1.5) * (up.clamp(-2, 2) - 0.5)
    ),
    Activation("silu_then_clamp", "interleaved", limit=1, up_limit=3): (
        lambda gate, up: _silu(gate).clamp(max=1) * up.clamp(-3, 3)
    ),
    Activation("situ", limit=4, up_limit=25): _situ,
    Activation("situ", "interleaved", limit=2, up_limit=math.inf, offset=1): (
        lambda gate, up: 2 * torch.tanh(gate / 2) * torch.sigmoid(gate) * (up + 1)
    ),
}


def _gate_and_up(projected, activation):
    if activation == "relu2":
        return projected, torch.zeros_like(projected)
    if activation == "swiglu_oai" or getattr(activation, "gating", "") == "interleaved":
        return projected[:, ::2], projected[:, 1::2]
    return projected.tensor_split(2, dim=1)


def local_experts(ids, expert_map, experts):
    """Each pair's expert, or -1. In plain Python, so that it shares nothing with the library."""
    local = ids.flatten().tolist()
    if expert_map is not None:
        mapping = dict(enumerate(expert_map.tolist()))
        local = [mapping.get(expert, -1) for expert in local]
    return [expert if 0 <= expert < experts else -1 for expert in local]


class LayerReference:
    """Accepts fp32 sums, rounded to the dtype after each GEMM, the activation and the last sum.

    The errors of a row's I activations are independent, so in the second GEMM they add like a
    random walk. Each is at most its bound and has at most a third of that bound's square as
    variance, so 4 times the bounds' root sum of squares is 7 standard deviations. All else is
    added at its worst. A token with no valid choice must be exactly zero.

    Quantising the activations is one more such error, of half a step: which way a value rounds
    cannot be foretold, as its scale depends on the errors before it. That widens the interval, so
    a row's errors must also have no larger a root mean square than such a walk can.
    """

    def __init__(self, case):
        self._dtype, (tokens, top_k) = case.hidden.dtype, case.ids.shape
        self._eps = torch.finfo(torch.promote_types(self._dtype, torch.float32)).eps
        local = local_experts(case.ids, case.expert_map, len(case.w2))
        local = torch.tensor(local, dtype=torch.int64, device=case.hidden.device)
        experts, pairs = local.sort()
        self._experts, pairs = experts[experts >= 0], pairs[experts >= 0]
        token = pairs // max(top_k, 1)
        weight = case.weights.detach().double().flatten()[pairs, None]

        formats_in = [formats.input_format(w) for w in (case.w13, case.w2)]
        w13, w2 = (formats.exact(w, self._dtype) for w in (case.w13, case.w2))
        x = formats.exact(formats.as_input(case.hidden, formats_in[0]), self._dtype)[token]
        if case.weights_on_input:
            x, weight = x * weight, torch.ones_like(weight)
        projected, error = self._linear(x, w13, case.w13_bias, formats_in[0])
        if case.weights_on_input and not formats_in[0]:  # a composed layer rounds each product
            error += 4 * self._multiply(self._rounding(x.abs()) ** 2, w13**2).sqrt()
        activated, squared_error = self._activate(projected, error, case.activation)
        if formats_in[1]:
            largest = activated.abs() + 2 * squared_error.sqrt()
            squared_error += formats.half_steps(largest, formats_in[1]) ** 2
        # A kernel may weight the activations before it rounds them, and so make them subnormal.
        squared_error += (self._rounding(0) / weight.abs().clamp(min=1e-100)) ** 2
        products, error = self._linear(activated, w2, case.w2_bias, formats_in[1])
        error += 4 * self._multiply(squared_error, w2**2).sqrt()
        error += (top_k + 1) * self._eps * products.abs()

        def combine(rows):
            return rows.new_zeros(tokens, rows.shape[1]).index_add_(0, token, rows)

        self.exact, error = combine(weight * products), combine(weight.abs() * error)
        self._low, self._high = ((self.exact + e).to(self._dtype) for e in (-error, error))
        # With the last two roundings also counted 4 times.
        walk = error + 7 * self._rounding(combine((weight * products).abs()))
        self._walk = walk if formats_in[1] else None

    @property
    def bounds(self):
        return self._low, self._high

    def _multiply(self, x, w):
        if len(w) > 64 or len(x) == 0:  # tests with many experts have small ones
            return (w[self._experts] @ x[..., None])[..., 0]
        sizes = self._experts.bincount(minlength=len(w)).tolist()
        return torch.cat([rows @ w[e].T for e, rows in enumerate(x.split(sizes)) if sizes[e]])

    def _rounding(self, magnitude):
        info = torch.finfo(self._dtype)
        return info.eps / 2 * (magnitude + info.smallest_normal)

    def _linear(self, x, w, bias, x_format):
        """The product, and its error from accumulating and rounding."""
        bias = x.new_zeros(()) if bias is None else bias.detach().double()[self._experts]
        product = self._multiply(x, w) + bias
        magnitude = self._multiply(x.abs(), w.abs()) + bias.abs()
        slack = (2 * math.sqrt(x.shape[1]) + 4) * self._eps * magnitude
        if x_format and "fp8" in x_format:
            slack += formats.fp8_slack(self._multiply(x**2, w**2))
        return product, slack + self._rounding(product.abs())

    def _activate(self, projected, error, activation):
        """The activations, and the sum of the squares of their errors' bounds."""
        formula = (FORMULAS | RECORDS)[activation]
        (gate, up), (gate_error, up_error) = (
            _gate_and_up(each, activation) for each in (projected, error)
        )
        exact = formula(gate, up)

        def moved(gate_by, up_by):
            ends = (formula(gate + sign * gate_by, up + sign * up_by) for sign in (-1, 1))
            return torch.maximum(*((end - exact).abs() for end in ends))

        own = self._rounding(exact.abs()) + 4 * self._eps * (exact.abs() + (gate * up).abs())
        if activation == "gelu" and self._dtype.itemsize == 2:
            own += FITTED_GELU_ERROR * up.abs()
        if getattr(activation, "function", "") == "situ" and self._dtype.itemsize == 2:
            own += 2 * HARDWARE_TANH_ERROR * (exact.abs() + formula(gate, 0 * up).abs())
        return exact, moved(gate_error, 0) ** 2 + moved(0, up_error) ** 2 + own**2

    def check(self, result):
        came = result.shape, result.dtype, result.device
        assert came == (self._low.shape, self._low.dtype, self._low.device)
        right = (self._low <= result) & (result <= self._high)
        if not right.all():
            raise AssertionError(describe_errors(~right, result, self.exact))
        if self._walk is not None and result.numel():
            # Were every error at its bound, this would be a quarter.
            spread = ((result - self.exact) / self._walk).square().mean(1, keepdim=True).sqrt()
            if (wrong := (spread > 0.3).expand_as(result)).any():
                errors = describe_errors(wrong, result, self.exact)
                raise AssertionError(f"whole rows are off, by {spread.max():.2f} bounds: {errors}")
