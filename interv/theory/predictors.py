"""Fitting a map from a zero-shot state to coefficients. Each fit returns the layers that `Conditional` stores."""

import torch
from jaxtyping import Float
from torch import Tensor

from interv.interventions.conditional import Layer, run_layers

States = Float[Tensor, "query width"]
Targets = Float[Tensor, "query rank"]

HIDDEN = 128
_STEPS, _PATIENCE, _HELD_OUT = 1000, 50, 0.2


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
@torch.enable_grad()
def fit_mlp(states: States, targets: Targets, *, seed: int) -> list[Layer]:
    """Two layers with a GELU, trained by AdamW and stopped early on a fifth of the queries."""
    random = torch.Generator().manual_seed(seed)
    inputs, mean, gain = _standardised(states)
    centre = targets.mean(dim=0)
    size = (targets - centre).square().mean().sqrt().nan_to_num().clamp(min=1e-12)  # one factor, so the loss is the MSE
    inputs, wanted = inputs.float(), (targets - centre) / size
    order = torch.randperm(len(inputs), generator=random)
    held, train = order.tensor_split([max(1, round(_HELD_OUT * len(inputs)))])

    def layer(outputs: int, width: int) -> Layer:
        weight = (2 * torch.rand(outputs, width, generator=random) - 1) / width**0.5
        return weight.requires_grad_(), torch.zeros(outputs, requires_grad=True)

    layers = [layer(HIDDEN, inputs.shape[1]), layer(targets.shape[1], HIDDEN)]
    optimiser = torch.optim.AdamW([part for each in layers for part in each], lr=1e-3, weight_decay=1e-4)
    best_loss, best_step = torch.inf, 0
    for step in range(_STEPS):
        errors = (run_layers(layers, inputs) - wanted).square().sum(dim=1)
        if (loss := float(errors[held].detach().mean())) < best_loss:
            best_loss, best_step = loss, step
            first, second = ((weight.detach().clone(), bias.detach().clone()) for weight, bias in layers)
        if step - best_step >= _PATIENCE:
            break
        optimiser.zero_grad()
        errors[train].mean().backward()
        optimiser.step()
    return [_on_raw_states(first, mean, gain), (second[0] * size, second[1] * size + centre)]
