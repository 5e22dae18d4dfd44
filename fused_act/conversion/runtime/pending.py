"""A tensor with steps still to be applied to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from ..._core.activation import Activation
from ..._core.chain import Chain
from ..._core.extension import saves_operands
from ..._core.observers import observers
from ..._core.records import LEARNED, NAMED, RECORDS
from ..._core.routing import activate, widened_by_autocast
from ..._core.spellings import is_widened_by_autocast, saves_its_input
from .norms import Norm


@dataclass(slots=True, eq=False)
class Pending:
    """It absorbs steps in the order of the formula, and `force` computes those so far."""

    input: Tensor
    owned: bool
    """Nothing else refers to `input`'s memory."""
    bias: Tensor | None = None
    bias_dim: int = -1
    norm: Norm | None = None
    residual: Tensor | None = None
    add: Callable[[Tensor, Tensor], Tensor] = torch.add
    """The addition as it was written, for when no activation follows after all."""
    activation: Activation | None = None
    callee: Any = None
    """The activation's module or function."""
    gate: Tensor | None = None
    sigmoid_gate: bool = False
    gate_callee: Any = None
    owns_gate: bool = False
    gain: float = 1.0
    dropout: float = 0.0
    skip: Tensor | None = None
    whole: Callable[[Tensor], Tensor] | None = None
    """Softmax or GLU, in place of all the rest."""
    overwrites: bool = False
    """The activation was written in place, on a tensor that others may see."""
    activates_in_place: bool = False
    """It was written in place, on any tensor."""

    @property
    def is_untouched(self) -> bool:
        """The chain's value is still `input` itself."""
        return (
            self.activation is None
            and self.norm is None
            and self.residual is None
            and self.bias is None
        )

    @property
    def borrows(self) -> bool:
        """Other code could change a tensor that the steps have yet to read."""
        return not self.owned or self.residual is not None or self.gate is not None

    @property
    def has_tail(self) -> bool:
        return self.gate is not None or self.gain != 1 or self.dropout > 0

    @property
    def takes_a_tail(self) -> bool:
        return self.activation is not None and self.norm is None

    @property
    def is_lone_sigmoid(self) -> bool:
        has_head = not (self.bias is None and self.residual is None and self.norm is None)
        return self.activation == NAMED["sigmoid"] and not (has_head or self.has_tail)

    def chain(self) -> Chain:
        scalars = (self.gain, None, self.dropout, True, self.sigmoid_gate, self.skip)
        return Chain(self.bias, self.bias_dim, self.residual, self.gate, *scalars)

    def force(self) -> Tensor:
        activation = self.activation
        if activation is None:
            return self._without_activation()
        tokens = self._announce() if modules._global_forward_hooks else ()
        records = torch.is_grad_enabled()
        if records:
            self._copy_what_only_we_would_save()
        x = self.input
        if is_widened_by_autocast(activation, self.callee) and torch.is_autocast_enabled("cuda"):
            x = widened_by_autocast(x if self.norm is None else self.norm.alone(x))
            output = activate(activation, x, False, self.chain())
        elif self.norm is not None:
            output = self.norm.fused(x, activation, self.residual)
        else:
            # Writing over the input spares an allocation, unless backward would need a copy.
            record = RECORDS[activation.name]
            spares = not records or (self.gate is None and record.active is not None)
            if self.activates_in_place and not self.has_tail:  # Then torch's keeps its output too.
                spares |= record.backward_from_output is not None
            in_place = self.overwrites or (spares and self.owned and not x._is_view())
            output = activate(activation, x, in_place, self.chain())
        for observer, token in tokens:
            observer.after_fused(token, output)
        return output

    def _copy_what_only_we_would_save(self) -> None:
        """The original steps let the model change such a tensor later, and so must the chain."""
        assert self.activation is not None
        goes_on = self.has_tail or self.norm is not None
        if self.overwrites or not saves_operands(self.activation, self.gate is not None, goes_on):
            return
        if self.bias is not None:
            self.bias = self.bias.clone()
        if self.owned and self.residual is None and self.gate is None:
            return
        operands = (self.input, self.bias, self.residual, self.gate)
        differentiated = [t is not None and t.requires_grad for t in operands]
        if not any(differentiated) and self.norm is None and self.activation.name not in LEARNED:
            return
        is_direct = self.bias is None and self.residual is None and differentiated[0]
        is_saved_anyway = is_direct and saves_its_input(self.activation, self.callee)
        if not (self.owned or self.norm is not None or is_saved_anyway):
            self.input = self.input.clone()
        if self.residual is not None:
            self.residual = self.residual.clone()
        if (
            self.gate is not None
            and not self.owns_gate
            and (self.sigmoid_gate or not any(differentiated[:3]))
        ):
            self.gate = self.gate.clone()

    def _without_activation(self) -> Tensor:
        x = self.input
        if self.whole is not None:
            output = self.whole(x)
            for observer in observers():
                observer.after_fused(
                    observer.before_fused(self.callee, NAMED["identity"], x, None), output
                )
            return output
        if self.bias is not None:
            x = activate(NAMED["identity"], x, False, Chain(self.bias, self.bias_dim))
        if self.norm is not None:
            x = self.norm.alone(x)
        return x if self.residual is None else self.add(x, self.residual)

    def _announce(self) -> list[tuple[Any, Any]]:
        return [(each, token) for each in observers() for token in self._announce_to(each)]

    def _announce_to(self, observer: Any) -> list[Any]:
        tokens = []
        if self.callee is not None:
            own = self.chain() if self.norm is None else None
            tokens.append(observer.before_fused(self.callee, self.activation, self.input, own))
        if self.gate_callee is not None:
            # To the sigmoid, the rest of the chain is the gate.
            ungated = self.chain()._replace(gate=None, sigmoid_gate=False, dropout=0.0)
            assert self.activation is not None
            with torch.no_grad():
                rest = activate(self.activation, self.input, False, ungated)
            chain = Chain(gate=rest, dropout=self.dropout)
            tokens.append(
                observer.before_fused(self.gate_callee, NAMED["sigmoid"], self.gate, chain)
            )
        return tokens


def force(value: Any) -> Any:
    return value.force() if isinstance(value, Pending) else value
