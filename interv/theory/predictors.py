"""Fitting a map from a zero-shot state to coefficients. Each fit returns the layers that `Conditional` stores."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from interv.interventions.predicted import Layer, run_layers

States = Float[Tensor, "query width"]
Targets = Float[Tensor, "query rank"]

HIDDEN = 128
_HELD_OUT = 0.2


def _standardised(states: States) -> tuple[States, Tensor, Tensor]:
    """A few features of a residual stream dwarf the others, so each gets unit variance."""
    states = states.double()
    mean, deviation = states.mean(dim=0), states.std(dim=0)
    varies = deviation > 1e-5 * states.square().mean().sqrt()  # dividing by rounding noise would make it a signal
    gain = torch.where(varies, 1 / deviation, 0)
    return (states - mean) * gain, mean, gain


def _on_raw_states(layer: Layer, mean: Tensor, gain: Tensor) -> Layer:
    weight = layer[0].double() * gain
    return weight.float(), (layer[1] - weight @ mean).float()


class Ridge:
    """Closed-form regression on one set of states, with the penalty that has the least leave-one-out error."""

    def __init__(self, states: States) -> None:
        self.inputs, self.mean, self.gain = _standardised(states)
        energies, self.loadings = torch.linalg.eigh(self.inputs @ self.inputs.T)
        self.energies = energies.clamp(min=0)
        self.penalties = torch.logspace(-3, 3, 13, dtype=torch.float64) * states.shape[1]

    def fit(self, targets: Targets) -> list[Layer]:
        intercept = targets.double().mean(dim=0)
        centred = targets.double() - intercept
        projected = self.loadings.T @ centred
        kept = self.energies / (self.energies + self.penalties[:, None])  # [penalty, direction]
        leverage = kept @ self.loadings.square().T + 1 / len(targets)
        left_out = (centred - self.loadings @ (kept[:, :, None] * projected)) / (1 - leverage[:, :, None])
        penalty = self.penalties[left_out.square().sum(dim=(1, 2)).argmin()]
        weight = (self.loadings @ (projected / (self.energies + penalty)[:, None])).T @ self.inputs
        return [_on_raw_states((weight, intercept), self.mean, self.gain)]


@torch.inference_mode(False)
def fit_mlp(states: States, targets: Targets, *, seed: int) -> list[Layer]:
    """Two layers with a GELU, trained by AdamW and stopped early on a fifth of the queries."""
    random = torch.Generator().manual_seed(seed)
    inputs, mean, gain = _standardised(states)
    centre = targets.mean(dim=0)
    size = (targets - centre).square().mean().sqrt().nan_to_num().clamp(min=1e-12)  # one factor, so the loss is the MSE
    inputs, wanted = inputs.float(), (targets - centre) / size

    def layer(outputs: int, width: int) -> Layer:
        weight = (2 * torch.rand(outputs, width, generator=random) - 1) / width**0.5
        return weight, torch.zeros(outputs)

    def errors() -> Tensor:
        return (run_layers(layers, inputs) - wanted).square().sum(dim=1)

    layers = [layer(HIDDEN, inputs.shape[1]), layer(targets.shape[1], HIDDEN)]
    parameters = [part for each in layers for part in each]
    weight, bias, top, top_bias = train(parameters, errors, len(inputs), random, rate=1e-3, steps=1000, patience=50)
    return [_on_raw_states((weight, bias), mean, gain), (top * size, top_bias * size + centre)]


@torch.enable_grad()
def train(
    parameters: list[Tensor],
    errors: Callable[[], Float[Tensor, " query"]],
    queries: int,
    random: torch.Generator,
    *,
    rate: float,
    steps: int,
    patience: int,
) -> list[Tensor]:
    """AdamW on most of the queries. Returns the parameters as they were when the other fifth had its least error."""
    held, seen = torch.randperm(queries, generator=random).tensor_split([max(1, round(_HELD_OUT * queries))])
    optimiser = torch.optim.AdamW(
        [each.requires_grad_() for each in parameters], lr=rate, weight_decay=1e-4, fused=True
    )
    best_loss, best_step = torch.inf, 0
    for step in range(steps):
        current = errors()
        if (loss := float(current[held].detach().mean())) < best_loss:
            best_loss, best_step, best = loss, step, [each.detach().clone() for each in parameters]
        if step - best_step >= patience:
            break
        optimiser.zero_grad()
        current[seen].mean().backward()
        optimiser.step()
    return best
