"""A module that has a batch norm's attributes and state_dict, and a real one as its child.

Tools find batch norms by type, to freeze, recalibrate or replace them. Were the module itself one,
a replacement would take its activation with it.
"""

from typing import Any

from torch import nn

_STORES = ("_parameters", "_buffers")


class _Children(dict[str, Any]):
    """Some tools write a replacement straight into `_modules`. It takes over the shared stores."""

    def __setitem__(self, name: str, module: Any) -> None:
        old = self.get(name)
        if name == "norm" and old is not None and old is not module:
            for store in _STORES:
                shared = vars(old)[store]
                vars(old)[store] = dict(shared)
                shared.clear()
                shared.update(vars(module)[store])
                vars(module)[store] = shared
        super().__setitem__(name, module)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that pickles do not name this class."""
        return dict, (), None, None, iter(self.items())


def _of_the_norm(name: str) -> Any:
    def write(self: Any, value: Any) -> None:
        if "_modules" in vars(self):  # Module's constructor sets `training` before there is one.
            setattr(self.norm, name, value)

    return property(lambda self: getattr(self.norm, name), write)


class NormHolder(nn.Module):
    """It and its child `norm` keep their tensors in the same two dictionaries."""

    norm: Any
    _version = nn.BatchNorm2d._version

    training = _of_the_norm("training")
    num_features = _of_the_norm("num_features")
    eps = _of_the_norm("eps")
    momentum = _of_the_norm("momentum")
    affine = _of_the_norm("affine")
    track_running_stats = _of_the_norm("track_running_stats")

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self._hold(norm)

    def _hold(self, norm: nn.BatchNorm2d) -> None:
        vars(self).update({store: vars(norm)[store] for store in _STORES})
        vars(self)["_modules"] = _Children(norm=norm, **self._modules)

    def reset_running_stats(self) -> None:
        self.norm.reset_running_stats()

    def reset_parameters(self) -> None:
        self.norm.reset_parameters()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        for name in (*self._parameters, *self._buffers):
            state.pop(f"{prefix}norm.{name}", None)
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self.norm._load_from_state_dict(state, prefix, *rest)
        # The child is loaded next, and is given what it now has.
        state.update(self.norm.state_dict(prefix=f"{prefix}norm.", keep_vars=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "norm" not in self._modules:  # Format 1 had no child.
            norm = nn.BatchNorm2d(0, affine=False, track_running_stats=False)
            settings = (name for name, each in vars(NormHolder).items() if type(each) is property)
            vars(norm).update({name: vars(self).pop(name) for name in (*settings, *_STORES)})
            self._hold(norm)
        vars(self)["_modules"] = _Children(self._modules)
