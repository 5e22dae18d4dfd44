"""Attaches a conversion to a module, as a generated subclass with the rewritten methods.

The instance gains nothing, so it has no cycle, and a copy of any kind runs its own weights.
"""

import abc
import contextlib
import copy
import copyreg
import functools
import importlib
import math
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from .. import nn as fused_nn
from .._recomputation import recomputing
from .analysis.routines import growth, routines
from .analysis.sites import Site
from .runtime.links import Link
from .runtime.rewriting import Program, rewritten

FORMAT_VERSION = 2


class Conversion(NamedTuple):
    """What `convert` decided for the modules of one generated class."""

    original: type
    programs: tuple[Program, ...]
    refused: tuple[tuple[str, str], ...] = ()
    """The reason for each site that a check turned down, by key, by method, or "*" for all."""
    unchecked: str | None = None
    """Why the example inputs could not be run."""
    recomputes: bool = False
    """Whether `forward` puts recipes in the place of cheap saved tensors."""

    @property
    def changes_a_method(self) -> bool:
        return bool(self.programs) or self.recomputes


def is_refused(refused: dict[str, str], site: Site) -> str | None:
    return refused.get(site.key) or refused.get(site.key.partition(":")[0]) or refused.get("*")


def plan(
    module: nn.Module,
    refused: dict[str, str],
    unchecked: str | None = None,
    wrap: Callable[[Site, Link], Link] = lambda site, link: link,
    fuses_any_size: bool = False,
) -> Conversion:
    """For the module as it is now."""
    original = original_class(module)
    found = list(routines(module, original))
    grows = growth(module) if found and not fuses_any_size else math.inf

    def link_for(site: Site, link: Link) -> Link | None:
        return None if is_refused(refused, site) else wrap(site, link)

    programs = tuple(filter(None, (routine.program(link_for, grows) for routine in found)))
    return Conversion(original, programs, tuple(refused.items()), unchecked if programs else None)


def conversion_of(module: nn.Module) -> Conversion | None:
    return getattr(type(module), "_fused_act", None)


# Modules that keep their own class, as no site of theirs passed the check.
_wholly_refused: weakref.WeakKeyDictionary[nn.Module, Conversion] = weakref.WeakKeyDictionary()


def refusals(module: nn.Module) -> dict[str, str]:
    conversion = conversion_of(module) or _wholly_refused.get(module)
    return dict(conversion.refused) if conversion else {}


def original_class(module: nn.Module) -> type:
    """`parametrize` expects its own subclass to stay the outermost."""
    conversion = conversion_of(module)
    if conversion is not None:
        return conversion.original
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def attach(module: nn.Module, conversion: Conversion | None) -> None:
    """In place of any that the module has. An empty one leaves it its original class."""
    original = original_class(module)
    old = next(
        kind for kind in type(module).__mro__ if kind is original or "_fused_act" in vars(kind)
    )
    new = _generated(conversion) if conversion and conversion.changes_a_method else original
    _wholly_refused.pop(module, None)
    if conversion and conversion.refused and new is original:
        _wholly_refused[module] = conversion
    if new is old:
        return
    # accelerate's hooks, among others, keep a bound method and call that.
    held = {
        key: name
        for key, value in vars(module).items()
        if type(value) is MethodType and value.__self__ is module
        for name in _rewritten_names(old, new)
        if value.__func__ in (getattr(original, name, None), _function(old, module, name))
    }
    object.__setattr__(module, "__class__", _rebased(type(module), old, new))
    vars(module).update(
        {key: MethodType(_function(new, module, name), module) for key, name in held.items()}
    )


def _rewritten_names(*kinds: type) -> set[str]:
    return {
        name for kind in kinds for name, value in vars(kind).items() if isinstance(value, _Method)
    }


def _function(kind: type, module: nn.Module, name: str) -> Any:
    method = vars(kind).get(name)
    return method.bound(module).__func__ if isinstance(method, _Method) else getattr(kind, name)


def _rebased(kind: Any, old: type, new: type) -> type:
    """`fully_shard` and `parametrize` put subclasses of their own over ours."""
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    return type(kind)(
        kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), {**vars(kind)}
    )


class _Method:
    """On a module it is the rewritten method, and on the class the original function."""

    def __init__(self, original: type, name: str, program: Program | None) -> None:
        self.owner, self.name, self.rewritten = original, name, program and rewritten(program)

    def __set_name__(self, generated: Any, name: str) -> None:
        self.generated = generated

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        current, ours = getattr(self.owner, self.name), self.rewritten
        if module is None:
            return current
        if (
            not is_dynamo_compiling()
            and ours is not None
            and current is ours.original
            and ours.inner.__code__ is ours.code
        ):
            return MethodType(ours.fused, module)
        return getattr(super(self.generated, module), self.name)

    bound = __get__


class _RecomputingMethod(_Method):
    def __init__(self, original: type, name: str, program: Program | None) -> None:
        super().__init__(original, name, program)
        self._scoped: Any = None

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or is_dynamo_compiling() or not torch.is_grad_enabled():
            return _Method.__get__(self, module)
        return self.bound(module)

    def bound(self, module: Any, kind: type | None = None) -> Any:
        """It has the signature of the class's function, which may have been patched since."""
        current = getattr(self.owner, self.name)
        if self._scoped is None or self._scoped.__wrapped__ is not current:
            self._scoped = functools.wraps(current)(recomputing(self._call))
        return MethodType(self._scoped, module)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _Method.__get__(self, module)(*args, **kwargs)


class Converted(nn.Module):
    """A base of every generated class."""

    _fused_act: Conversion

    def __init_subclass__(cls, **keywords: Any) -> None:
        if Converted not in cls.__bases__:  # A registry of subclasses must not learn of ours.
            super().__init_subclass__(**keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles cannot name the generated class."""
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        function, arguments, *rest = reduced
        if function is not copyreg.__newobj__ or Converted not in type(self).__bases__:  # type: ignore[attr-defined]
            return function, arguments, *rest
        conversion = self._fused_act
        stored = _Stored(dict(conversion.refused), conversion.recomputes, generated=type(self))
        return rebuild, (conversion.original, stored, *arguments[1:]), *rest


_classes: weakref.WeakValueDictionary[Conversion, type] = weakref.WeakValueDictionary()


def _generated(conversion: Conversion) -> type:
    kind = _classes.get(conversion)
    if kind is None:
        original, programs = conversion.original, {each.name: each for each in conversion.programs}
        methods = {name: _Method(original, name, program) for name, program in programs.items()}
        if conversion.recomputes:
            methods["forward"] = _RecomputingMethod(original, "forward", programs.get("forward"))
        kind = _classes[conversion] = _subclass(conversion, methods)
        if kind.__module__.startswith("diffusers.models."):
            _register_with_diffusers(kind, conversion.original)
    return kind


def _register_with_diffusers(generated: type, original: type) -> None:
    """Its caches and layer skipping look a block up by exact class."""
    with contextlib.suppress(ImportError, ValueError):  # An older release, or no such block.
        registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
        registry.register(generated, copy.copy(registry.get(original)))


def _subclass(conversion: Conversion, members: dict[str, Any]) -> type:
    """Under the original's name, and without a word to a metaclass that may keep a registry."""
    original = conversion.original
    names = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    create = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__
    namespace = {**names, **members, "_fused_act": conversion}
    bases = (Converted, original) if _is_laid_out_as_a_module(original) else (original, Converted)
    return create(type(original), original.__name__, bases, namespace)


def _is_laid_out_as_a_module(kind: Any) -> bool:
    """Python compares the first bases of two classes, before it lets an instance change class."""
    return kind is object or (kind.__dictoffset__ != 0 and _is_laid_out_as_a_module(kind.__base__))


class _Stored:
    """What a pickle keeps of a conversion. The sites themselves are found again."""

    def __init__(
        self,
        refused: dict[str, str],
        recomputes: bool = False,
        swapped: tuple[str, ...] = (),
        generated: type | None = None,
    ) -> None:
        self.refused, self.recomputes = refused, recomputes
        self.swapped, self.generated = swapped, generated

    def __deepcopy__(self, memo: Any) -> "_Stored":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (FORMAT_VERSION, self.refused, self.recomputes)


def load(version: int, *fields: Any) -> _Stored:
    """Pickles name this function, `rebuild` and `FusedMethod`."""
    if version > FORMAT_VERSION:
        raise ValueError(f"this model was converted by a newer fused_act (format {version})")
    if version > 1:
        return _Stored(*fields)
    # Format 1 numbered a method's sites, so a site that differed now stands for its method.
    _accepted, refused, swapped = fields
    differing = {key.partition("#")[0]: why for key, why in refused.items() if "reach" not in why}
    return _Stored(differing, swapped=tuple(swapped))


def rebuild(kind: type, stored: _Stored, *arguments: Any) -> nn.Module:
    if stored.generated is not None:
        return copyreg.__newobj__(stored.generated, *arguments)  # type: ignore[attr-defined]

    module = copyreg.__newobj__(kind, *arguments)  # type: ignore[attr-defined]

    def convert_once_whole(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _restore_format_1(module, stored.swapped)
        attach(module, plan(module, stored.refused)._replace(recomputes=stored.recomputes))

    # On the instance, since `weights_only` loading fills only objects of the listed classes.
    vars(module)["__setstate__"] = convert_once_whole
    return module


class FusedMethod:
    """A converted method that a model of format 1 also kept under another name."""

    __self__: nn.Module
    __name__: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _function(type(self.__self__), self.__self__, self.__name__)(
            self.__self__, *args, **kwargs
        )


def _restore_format_1(module: nn.Module, swapped: tuple[str, ...]) -> None:
    """It put our drop-ins in the place of torch's activation modules."""
    for child in map(module._modules.get, swapped):
        name = type(child).__name__
        if type(child) is getattr(fused_nn, name, None) and hasattr(nn, name):
            child.__class__ = getattr(nn, name)
