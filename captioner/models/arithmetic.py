"""How a pass through a model does its arithmetic: the precision, dropout and the weights' gradients."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from featshard.compute import onednn

FEATURE_LENGTH = 16
PACKING_ROWS = 256  # products of more rows gain nothing from packed weights
USES_THAT_REPAY_TRANSPOSING = 10
GRADIENT_PIECE = LONG_MASK = 1 << 21  # values


class Arithmetic:
    """Valid until the weights change. Products run in `dtype`; cell states and softmaxes in `exact`.

    A recurrent layer is used at every step. Autograd would build and add up its gradient each time;
    here the steps only keep their operands, and one large product at the end does it all.
    """

    def __init__(self, dtype: torch.dtype, dropout: float = 0.0, generator: torch.Generator | None = None) -> None:
        self.dtype = dtype
        self.exact = torch.promote_types(dtype, torch.float32)
        self._dropout, self._generator = dropout, generator
        self._layers: dict[nn.Linear, tuple[_Tape, Tensor]] = {}
        self._embeddings: dict[nn.Module, tuple[_Tape, Tensor]] = {}

    def linear(self, layer: nn.Linear, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """layer(x) + addend. A layer that gets an addend has no bias of its own."""
        if layer not in self._layers:
            tape = _Tape(layer.weight.detach().to(self.dtype))
            self._layers[layer] = tape, _WeightGradient.apply(layer.weight, tape, _add_products)
        if layer.bias is not None:
            addend = layer.bias.to(self.dtype)
        tape, link = self._layers[layer]
        product: Tensor = _Product.apply(x.to(self.dtype).flatten(0, -2), addend, link, tape)
        return product.view(*x.shape[:-1], layer.out_features)

    def drop(self, x: Tensor) -> Tensor:
        return x * self._dropout_mask(x) if self._dropout else x

    def drop_words(self, tokens: Tensor, share: float, blank: int) -> Tensor:
        """Like `drop`, it does nothing without dropout."""
        if not self._dropout:
            return tokens
        return tokens.where(torch.rand(tokens.shape, generator=self._generator, device=tokens.device) >= share, blank)

    def residual(self, x: Tensor, layer: nn.Linear, inputs: Tensor) -> Tensor:
        """x + drop(layer(inputs))."""
        if not self._dropout:
            return self.linear(layer, inputs, x)
        return x.addcmul(self.linear(layer, inputs), self._dropout_mask(x))

    def _dropout_mask(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return torch.empty_like(x).bernoulli_(1 - self._dropout, generator=self._generator) / (1 - self._dropout)
        # A random stretch of one long mask. Drawing each mask anew would take a CPU a tenth of its training time.
        long_mask = _long_mask(max(4 << x.numel().bit_length(), LONG_MASK), self._dropout, x.dtype)
        start = int(torch.randint(len(long_mask) - x.numel(), (), generator=self._generator))
        return long_mask[start : start + x.numel()].view(x.shape)

    def lstm(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden and cell states, from the summed inputs of the input, forget, output and new gates."""
        return _LstmCell.apply(gates, cell)

    def normalised(self, features: Tensor) -> Tensor:
        """Square roots, centred and brought to one length, which evens out channels and backbones. Were all
        inputs positive, each of Adam's steps would move every weight of a unit the same way."""
        features = features.to(self.dtype)
        roots = features.abs().sqrt_().copysign_(features)
        roots -= roots.mean(dim=-1, keepdim=True)
        lengths = torch.linalg.vector_norm(roots, dim=-1, keepdim=True).clamp_(min=1e-6)
        return roots.mul_(FEATURE_LENGTH / lengths)

    def embed(self, embedding: nn.Embedding | nn.Linear, ids: Tensor) -> Tensor:
        if embedding not in self._embeddings:
            tape = _Tape(embedding.weight.detach())
            self._embeddings[embedding] = tape, _WeightGradient.apply(embedding.weight, tape, _add_rows)
        tape, link = self._embeddings[embedding]
        rows: Tensor = _Lookup.apply(ids.flatten(), link, tape)
        return rows.view(*ids.shape, embedding.weight.shape[1]).to(self.dtype)


@lru_cache(maxsize=8)
def _long_mask(length: int, dropout: float, dtype: torch.dtype) -> Tensor:
    return (torch.rand(length, generator=torch.Generator().manual_seed(0)) >= dropout).to(dtype) / (1 - dropout)


def round_rows(count: int) -> int:
    """Up to an eighth more. oneDNN builds a kernel for each new shape, which takes longer than ten small products."""
    unit = 1 << max(count.bit_length() - 4, 3)
    return -(-count // unit) * unit


def _joined(*parts: Tensor) -> Tensor:
    """With zero rows at the end, where that spares oneDNN a new shape."""
    first, count = parts[0], sum(map(len, parts))
    if first.dtype == torch.bfloat16 and first.is_cpu and (spare := round_rows(count) - count):
        parts += (first.new_zeros(spare, first.shape[1]),)
    return torch.cat(parts) if len(parts) > 1 else first


class _Matrix:
    """x @ weight.T + addend. oneDNN would pack the weights anew for every product; `pack` does it once."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._can_pack = weight.dtype == torch.bfloat16 and not weight.is_cuda and onednn.works(weight.dtype)
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor, addend: Tensor | None = None, *, pack: bool) -> Tensor:
        addend = addend if addend is None or addend.dim() == 1 else _joined(addend)
        return self._product(_joined(x), addend, pack)[: len(x)]

    def _product(self, x: Tensor, addend: Tensor | None, pack: bool) -> Tensor:
        if not (pack and self._can_pack and len(x) <= PACKING_ROWS):
            return x @ self._weight.T if addend is None else torch.addmm(addend, x, self._weight.T)
        if self._packed is None:
            weight = self._weight
            if not weight.is_contiguous():  # in strips, which is twice as fast as torch's own transposing
                weight = torch.cat(weight.split(32, dim=1), dim=1)
            self._packed = onednn.pack_linear(weight, PACKING_ROWS // 2)
        return onednn.linear(x, self._packed, addend)


class _Tape:
    def __init__(self, weight: Tensor) -> None:
        self.weight, self.forward, self.backward = weight, _Matrix(weight), _Matrix(weight.T)
        self.uses = 0
        self.inputs: list[Tensor] = []
        self.gradients: list[Tensor] = []


class _WeightGradient(torch.autograd.Function):
    """Every use of a weight depends on this one's output, so its backward pass comes after all of theirs.
    It adds to a gradient that exists already: a new one at every step costs a fifth of the step in page faults."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tape: _Tape, add: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        ctx.weight, ctx.tape, ctx.add = weight, tape, add
        ctx.set_materialize_grads(False)
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, None, None]:
        tape, existing = ctx.tape, ctx.weight.grad
        total = torch.zeros_like(ctx.weight) if existing is None else existing
        if tape.inputs:
            ctx.add(total, _joined(*tape.inputs), _joined(*tape.gradients))
        tape.gradients, tape.inputs = [], []
        return total if existing is None else None, None, None


def _add_products(total: Tensor, inputs: Tensor, gradients: Tensor) -> None:
    rows = len(total) if total.is_cuda else max(1, GRADIENT_PIECE // total.shape[1])
    for piece, of_rows in zip(total.split(rows), gradients.split(rows, dim=1), strict=True):
        piece += (of_rows.T if inputs.shape[1] <= 256 else of_rows.T.contiguous()) @ inputs


def _add_rows(total: Tensor, ids: Tensor, gradients: Tensor) -> None:
    if total.is_cuda:  # on each device, the one of the two that adds in a fixed order
        total.index_put_((ids,), gradients, accumulate=True)
    else:
        total.index_add_(0, ids, gradients)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, link: Tensor, tape: _Tape) -> Tensor:
        ctx.tape, ctx.ids = tape, ids
        return tape.weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.tape.inputs.append(ctx.ids)
        ctx.tape.gradients.append(gradient)
        return None, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, link: Tensor, tape: _Tape) -> Tensor:
        ctx.tape, ctx.addend_is_bias = tape, addend is not None and addend.dim() == 1
        ctx.save_for_backward(x)
        tape.uses += 1
        return tape.forward(x, addend, pack=tape.uses > 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        ctx.tape.inputs.append(ctx.saved_tensors[0])
        ctx.tape.gradients.append(gradient)
        of_x = (
            ctx.tape.backward(gradient, pack=ctx.tape.uses >= USES_THAT_REPAY_TRANSPOSING)
            if ctx.needs_input_grad[0]
            else None
        )
        of_addend = (gradient.sum(dim=0) if ctx.addend_is_bias else gradient) if ctx.needs_input_grad[1] else None
        return of_x, of_addend, None, None


class _LstmCell(torch.autograd.Function):
    """With its backward pass written out, which halves the passes over memory. tanh(x) is computed as
    2 sigmoid(2x) - 1, because torch's sigmoid is several times faster on a processor."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        active = gates.to(previous.dtype, copy=True)
        entry, forget, output, new = active.chunk(4, dim=1)
        new.mul_(2)
        active.sigmoid_()
        new.mul_(2).sub_(1)
        cell = (forget * previous).addcmul_(entry, new)
        squashed = (cell * 2).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(active, previous, squashed)
        return (output * squashed).to(gates.dtype), cell

    @staticmethod
    def backward(ctx: Any, of_hidden: Tensor, of_cell: Tensor) -> tuple[Tensor, Tensor]:
        active, previous, squashed = ctx.saved_tensors
        entry, forget, output, new = active.chunk(4, dim=1)
        aten, dtype, of_hidden = torch.ops.aten, of_hidden.dtype, of_hidden.to(active.dtype)
        of_cell = aten.tanh_backward(of_hidden * output, squashed).add_(of_cell)
        parts = (
            aten.sigmoid_backward(of_cell * new, entry),
            aten.sigmoid_backward(of_cell * previous, forget),
            aten.sigmoid_backward(of_hidden * squashed, output),
            aten.tanh_backward(of_cell * entry, new),
        )
        return torch.cat(parts, dim=1).to(dtype), of_cell * forget
