"""`check_plugin`: its arguments, and the order of its checks."""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import hookfit
from hookfit import UsageError
from hookfit_devkit.check import training
from hookfit_devkit.check.bench import Bench, Fault, UnusableProblem
from hookfit_devkit.check.inference import safe_in_evaluate


def check_plugin(
    factory: Any, observer: bool = False, *, skip: Collection[str] = (), **arguments: Any
) -> None:
    """Raise an AssertionError, which says what to mend, unless a plugin keeps the rules.

    The checks are "hooks", "graphs", "repeat", "reuse", "resume", "cleanup", "evaluate" and
    "observer". They train many times, in a temporary working directory that is then removed.

    Args:
        factory: A class or function that builds the plugin anew, an installed plugin's name, or
            a plugin that is a module or a lone `@hookimpl` function.
        observer: Whether the plugin must also leave weights and random generators untouched.
        skip: The names of checks that do not apply to this plugin.
        **arguments: Arguments of `fit`, such as `model`, `data` or the other `plugins` that this
            one needs. Each run gets a deep copy. The default is a classifier 6-8-3 on 19 samples.

    Example:
        check_plugin(lambda: Clip(max_norm=0.5))
        check_plugin(CountPixels, observer=True, model=small_cnn, data=image_batches)
    """
    __tracebackhide__ = True
    # One fault often fails later checks too, so the most basic checks come first.
    checks: dict[str, Callable[[Bench], None]] = {
        "hooks": training.valid_hooks,
        "graphs": training.no_graphs,
        "repeat": training.repeatable,
        "reuse": training.starts_clean,
        "resume": training.resumes_exactly,
        "cleanup": training.cleans_up,
        "evaluate": functools.partial(safe_in_evaluate, observer=observer),
        "observer": training.only_observes if observer else lambda bench: None,
    }
    build = _as_factory(factory)
    if not isinstance(observer, bool):
        raise UsageError(
            f"observer= is a {type(observer).__name__}. Pass True or False, and name the other "
            "arguments: check_plugin(factory, model=..., data=...)."
        )
    skip = [skip] if isinstance(skip, str) else skip
    _check_arguments(skip, checks, arguments)
    # torch.manual_seed also seeds the accelerator, even if the runs use only the CPU.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with hookfit.preserve_rng(accelerator or "cpu"), _scratch_folder() as folder:
        bench = Bench(build, arguments, folder)
        for name, check in checks.items():
            try:
                if name not in skip:
                    check(bench)
            except Fault as fault:
                message = f"The plugin fails the check {name!r}: {fault}"
                raise AssertionError(message) from fault.__cause__
            except UnusableProblem as problem:
                raise UsageError(str(problem)) from None
            except Exception as error:
                advice = _ADVICE.get(name, "The traceback above shows where.")
                message = f"The plugin fails the check {name!r}: a run raised {error!r}. {advice}"
                raise AssertionError(message) from error


_ADVICE = {
    "hooks": "If the plugin needs another model, data or options, pass them to check_plugin().",
    "reuse": "Reset in on_fit_setup whatever a run changes or closes.",
    "resume": "A new instance must go on from load_state_dict() alone, also in mid-epoch.",
    "cleanup": "Reset in on_fit_setup: the run before may have ended anywhere.",
}


def _as_factory(factory: Any) -> Callable[[], Any]:
    if isinstance(factory, str):
        return functools.partial(hookfit.plugin, factory)
    if inspect.ismodule(factory) or hasattr(factory, "hookfit_impl"):
        return lambda: factory
    if not (inspect.isroutine(factory) or isinstance(factory, (type, functools.partial))):
        kind = type(factory).__name__
        raise UsageError(
            f"check_plugin() got an instance of {kind}, but needs several. "
            f"Pass the class, or a function that builds one: lambda: {kind}(...)"
        )
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UsageError(
            f"check_plugin() cannot call its factory: {error}. Pass a function without "
            f"arguments: lambda: {getattr(factory, '__name__', 'Plugin')}(...)"
        ) from None
    except ValueError:  # A subclass of list or dict has no signature.
        pass
    return factory


def _check_arguments(
    skip: Collection[str], checks: Collection[str], arguments: Collection[str]
) -> None:
    for name in skip:
        if name not in checks:
            raise UsageError(f"skip= has {name!r}. The checks are: {', '.join(checks)}.")
    reserved = ("run_dir", "resume")
    taken = [name for name in inspect.signature(hookfit.fit).parameters if name not in reserved]
    for name in arguments:
        if name not in taken:
            raise UsageError(
                f"check_plugin() does not take {name}=. Give the plugin's own options in the "
                f"factory. These go to fit(): {', '.join(taken)}."
            )


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    home = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="hookfit-", ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            yield Path.cwd()
        finally:
            os.chdir(home)
