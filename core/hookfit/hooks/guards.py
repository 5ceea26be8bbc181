"""Calling one implementation: picking its arguments, and explaining its mistakes."""

from collections.abc import Callable, Generator
from typing import cast

from hookfit.hooks.implementations import Function, Implementation
from hookfit.hooks.specs import Spec
from hookfit.values.errors import PluginError, SkipStep
from hookfit.values.state import State


class Skips:
    """Decides what a hook's `SkipStep` does.

    Attributes:
        defer: Set when there are several processes. It is given the skip, and the step goes on
            until all processes can leave it together.
    """

    def __init__(self) -> None:
        self.defer: Callable[[SkipStep], None] | None = None

    def handle(
        self, source: Implementation, spec: Spec, skip: SkipStep, values: tuple[object, ...]
    ) -> None:
        """Raise, or return to carry on as if the implementation were absent."""
        if spec.skip == "propagates":
            raise skip
        if spec.skip == "refused" or not (isinstance(values[0], State) and values[0].training):
            raise PluginError(
                f"Plugin {source.plugin!r} raised {type(skip).__name__} in {source.hook!r}, where "
                "there is no step to skip. Raise it from transform_batch to on_gradients, and only "
                "if state.training. To end the run, return a reason from get_stop_reason."
            ) from skip
        # The step cannot go on without a hook that replaces the backward pass.
        if self.defer is None or (spec.plain == "replaces" and not source.is_wrapper):
            raise skip
        self.defer(skip)


def guarded(implementation: Implementation, spec: Spec, skips: Skips) -> Function:
    """A function that takes all of the hook's arguments by position and calls the implementation.

    For a wrapper it is a generator function, which yields exactly once or raises.
    """
    function = implementation.function
    picks = [(name, spec.arguments.index(name)) for name in implementation.arguments]
    has_result = spec.name == "run_forward" if spec.is_engines else spec.has_one_result
    must_return = has_result or spec.plain == "chained"
    where = f"Plugin {implementation.plugin!r}, hook {implementation.hook!r}"

    def call(*values: object) -> object:
        arguments = {}
        for name, index in picks:
            arguments[name] = values[index]
        try:
            return function(**arguments)
        except SkipStep as skip:
            skips.handle(implementation, spec, skip, values)
            return None
        except Exception as error:
            _note(error, where)
            raise

    def wrap(*values: object) -> Generator[None, object, object]:
        body = cast(Generator[None, object, object], call(*values))
        try:
            next(body)
        except SkipStep as skip:
            skips.handle(implementation, spec, skip, values)
            return (yield)
        except StopIteration:
            raise PluginError(
                f"{where}: the wrapper returned without yielding. Write `return (yield)` there."
            ) from None
        except Exception as error:
            _note(error, where)
            raise
        result = inner_error = None
        try:
            try:
                result = yield
            except BaseException as error:
                inner_error = error
                body.throw(error)
            else:
                body.send(result)
        except StopIteration as stop:
            if stop.value is None and result is not None and must_return:
                raise PluginError(
                    f"{where}: the wrapper returned nothing, which drops the result. "
                    "Write `return (yield)`, or `result = yield` and then `return result`."
                ) from None
            return stop.value
        except Exception as error:
            if error is inner_error or is_relayed_stop(error, inner_error):
                raise
            if isinstance(error, SkipStep):
                skips.handle(implementation, spec, error, values)
                return result
            _note(error, where)
            raise
        finally:
            inner_error = None  # Its traceback refers to this frame, which would make a cycle.
        body.close()
        raise PluginError(f"{where}: the wrapper yielded twice. Yield exactly once.")

    return wrap if implementation.is_wrapper else call


def is_relayed_stop(error: BaseException, thrown: BaseException | None) -> bool:
    """Python turns a StopIteration that passes through a generator into a RuntimeError."""
    is_stop = isinstance(thrown, StopIteration)
    return is_stop and isinstance(error, RuntimeError) and error.__cause__ is thrown


def _note(error: Exception, where: str) -> None:
    # Exception.add_note does this, but Python 3.10 does not have it.
    vars(error).setdefault("__notes__", []).append(f"Raised in: {where}")
