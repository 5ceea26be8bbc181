"""hookfit calls hooks with a loop of its own. It must do what pluggy's loop does."""

from types import SimpleNamespace

import pluggy
from hypothesis import given, settings
from hypothesis import strategies as st

from hookfit import hookimpl, hookspec, init
from reference import make_model

IMPLEMENTATIONS = st.lists(
    st.tuples(
        st.sampled_from([{}, {"tryfirst": True}, {"trylast": True}]),
        st.sampled_from(["answers", "is silent", "raises", "wraps", "catches", "wraps and raises"]),
    ),
    max_size=6,
)


def make_plugin(number, options, kind, log):
    def plain(value):
        log.append(number)
        if kind == "raises":
            raise KeyError(number)
        return (number, value) if kind == "answers" else None

    def wrapper():
        log.append(f"<{number}")
        try:
            result = yield
        except KeyError:
            if kind != "catches":
                raise
            result = ["caught"]
        finally:
            log.append(f"{number}>")
        if kind == "wraps and raises":
            raise KeyError(number)
        return [result, number]

    wraps = kind in ("wraps", "catches", "wraps and raises")
    function = hookimpl(specname="on_ask", wrapper=wraps, **options)(wrapper if wraps else plain)
    return type(f"Plugin{number}", (), {"on_ask": staticmethod(function)})()


def outcome(call, log):
    log.clear()
    try:
        return call(value=7), list(log)
    except KeyError as error:
        return error.args, list(log)


@settings(max_examples=150)
@given(IMPLEMENTATIONS, st.booleans())
def test_the_order_the_results_and_the_errors(implementations, firstresult):
    @hookspec(firstresult=firstresult)
    def on_ask(value): ...

    log, specs = [], SimpleNamespace(on_ask=on_ask)
    plugins = [make_plugin(number, *how, log) for number, how in enumerate(implementations)]
    declaring = type("Declaring", (), {"hookspecs": specs})()
    ours = init(make_model(), plugins=[declaring, *plugins]).hooks

    manager = pluggy.PluginManager("hookfit")
    manager.add_hookspecs(specs)
    # pluggy calls the last one that was registered first, but those with `trylast` in their order.
    last = [
        p for p, (options, _) in zip(plugins, implementations, strict=True) if "trylast" in options
    ]
    for plugin in [*last, *(plugin for plugin in reversed(plugins) if plugin not in last)]:
        manager.register(plugin)
    assert outcome(ours.on_ask, log) == outcome(manager.hook.on_ask, log)
