"""What stands between the engine and one implementation: its arguments and its mistakes."""

from collections.abc import Callable, Generator
from typing import Any

from hookfit.hooks.checks import Implementation
from hookfit.values.errors import PluginError, SkipStep

OnSkip = Callable[[Implementation, SkipStep, tuple[Any, ...]], None]


def guarded(
    implementation: Implementation, offered: tuple[str, ...], on_skip: OnSkip, gives_result: bool
) -> Callable[..., Any]:
    """A function that takes all the `offered` arguments by position and calls the implementation.

    `on_skip` raises a skip again, or returns to carry on as if the implementation were absent.
    """
    function = implementation.function
    picks = [(name, offered.index(name)) for name in implementation.arguments]
    where = f"Plugin {implementation.plugin!r}, hook {implementation.hook!r}"

    def call(*values: Any) -> Any:
        arguments = {}
        for name, index in picks:
            arguments[name] = values[index]
        try:
            return function(**arguments)
        except SkipStep as skip:
            return on_skip(implementation, skip, values)
        except Exception as error:
            _note(error, where)
            raise

    def wrap(*values: Any) -> Generator[None, Any, Any]:
        body = call(*values)
        try:
            next(body)
        except SkipStep as skip:
            on_skip(implementation, skip, values)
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
            if stop.value is None and result is not None and gives_result:
                raise PluginError(
                    f"{where}: the wrapper returned nothing, which drops the result. "
                    "Write `return (yield)`, or `result = yield` and then `return result`."
                ) from None
            return stop.value
        except Exception as error:
            if error is inner_error:
                raise
            if isinstance(error, SkipStep):
                on_skip(implementation, error, values)
                return result
            _note(error, where)
            raise
        finally:
            inner_error = None  # Its traceback holds this frame.
        body.close()
        raise PluginError(f"{where}: the wrapper yielded twice. Yield exactly once.")

    return wrap if implementation.wrapper else call


def _note(error: Exception, where: str) -> None:
    # What add_note does, which Python 3.10 lacks.
    vars(error).setdefault("__notes__", []).append(f"Raised in: {where}")
