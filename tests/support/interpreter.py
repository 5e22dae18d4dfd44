"""Halves the time of Triton's interpreter, which patches the language anew for every call."""

from triton.runtime import interpreter


def patch_once_for_each_launch():
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        is_new = id(function.__globals__) not in patched
        patched.add(id(function.__globals__))
        return patch(function) if is_new else None

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
