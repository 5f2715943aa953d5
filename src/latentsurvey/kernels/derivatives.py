"""Derivatives of functions that take a batch of points.

A batch of copies of one point stands in for `torch.func`, whose first use costs over a second of imports.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def gradients(total: Tensor, inputs: Sequence[Tensor], *, again: bool = False) -> Sequence[Tensor]:
    """The gradient of a scalar, zero for the inputs that it does not depend on."""
    if not total.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(total, inputs, create_graph=again, retain_graph=True, materialize_grads=True)


@torch.enable_grad()
def value_and_gradient(function: Function, points: Tensor) -> tuple[Tensor, Tensor]:
    points = points.detach().requires_grad_()
    values = function(points)
    return values.detach(), gradients(values.sum(), [points])[0]


@torch.enable_grad()
def second_order(function: Function, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value, gradient and Hessian of a scalar function."""
    copies = point.detach().repeat(len(point), 1).requires_grad_()
    values = function(copies)
    (first,) = gradients(values.sum(), [copies], again=True)
    (second,) = gradients(first.trace(), [copies])
    return values[0].detach(), first[0].detach(), (second + second.T) / 2


@torch.enable_grad()
def pushforward(function: Function, point: Tensor, directions: Tensor) -> Tensor:
    """The derivatives (directions, outputs) of a vector function along each row of `directions`."""
    copies = point.detach().repeat(len(directions), 1).requires_grad_()
    outputs = function(copies)
    # The gradient of <outputs, dual> is linear in the dual, so a second reverse pass gives the forward one.
    dual = torch.zeros_like(outputs, requires_grad=True)
    (pulled,) = gradients((outputs * dual).sum(), [copies], again=True)
    return gradients((pulled * directions).sum(), [dual])[0]
