import pytest

from hookfit import PluginError, fit, hookimpl, hookspec
from reference import HOOKS, assert_same_weights, make_batches, make_model


def notify(hook, function, marked=True, **options):
    """A plugin of the class Notify with one member."""
    return type("Notify", (), {hook: hookimpl(**options)(function) if marked else function})()


def wrapper_that_drops_the_result(self):
    yield


def wrapper_that_never_yields(self):
    return
    yield


def wrapper_that_yields_twice(self):
    yield
    yield


async def coroutine(self): ...


def generator():
    return lambda self: (yield)


class Clashing:
    class hookspecs:
        @hookspec
        def on_record(self): ...


twice = notify("on_record", lambda self: None)
MISTAKES = [
    (
        [notify("on_epoch_ends", lambda self: None)],
        "Plugin 'Notify' has a hook 'on_epoch_ends', which does not exist. "
        "Did you mean 'on_epoch_end'?",
    ),
    ([notify("on_record", lambda self, recrod: None)], "'Notify'.*'recrod'. Did you mean 'record'"),
    ([notify("on_fit_end", lambda self, eror=None: None)], "'Notify'.*Did you mean 'error'"),
    ([notify("on_step_end", lambda self, loss: None)], "'Notify'.*by name: state, skipped"),
    ([notify("on_step_end", lambda self, *args: None)], "'Notify'.*'args'"),
    ([notify("on_record", lambda self: None, marked=False)], "'Notify'.*without @hookimpl"),
    ([notify("after_epoch", lambda self: None, marked=False)], "'Notify' has no hooks"),
    ([lambda state: None], "'<lambda>' has no hooks"),
    ([type(twice)], r"'Notify' is a class. Pass an instance: Notify\(\)"),
    ([twice, twice], "'Notify' is listed twice"),
    ({twice}, "Pass a list"),
    ([notify("run_forward", lambda self: None)], "'Notify'.*can only be wrapped"),
    ([notify("run_backward", generator())], r"'Notify'.*Mark it @hookimpl\(wrapper=True\)"),
    ([notify("run_backward", lambda self: None, wrapper=True)], "'Notify'.*must yield once"),
    ([notify("run_backward", generator(), hookwrapper=True)], "'Notify'.*Use wrapper=True"),
    ([notify("get_stop_reason", generator(), wrapper=True)], "'Notify'.*cannot be wrapped"),
    ([notify("on_record", coroutine)], "'Notify'.*async"),
    ([notify("on_record", lambda self: None, tryfirst=True, trylast=True)], "Choose one"),
    (
        [notify("run_forward", wrapper_that_drops_the_result, wrapper=True)],
        r"'Notify'.*returned nothing.*return \(yield\)",
    ),
    ([notify("run_forward", wrapper_that_never_yields, wrapper=True)], "without yielding"),
    ([notify("run_backward", wrapper_that_yields_twice, wrapper=True)], "yielded twice"),
    (
        [notify("run_optimizer", lambda self: None) for _ in range(2)],
        "'Notify' and 'Notify#2' each replace 'run_optimizer'",
    ),
    ([notify("state_dict", lambda self: {}, marked=False)], "'Notify' .* no load_state_dict"),
    ([Clashing()], "'Clashing' has hookspecs that cannot be added"),
    ([notify("get_modules", lambda self: make_model())], "Return a mapping of nn.Modules"),
    ([notify("transform_model", lambda self: "model")], "Return a torch.nn.Module"),
    ([notify("get_world", lambda self: 2)], "returns a hookfit.World"),
]


@pytest.mark.parametrize(("plugins", "message"), MISTAKES)
def test_a_mistake_is_named_before_the_first_update(plugins, message):
    model = make_model()
    with pytest.raises(PluginError, match=message):
        fit(model, make_batches(4), plugins=plugins, progress=False)
    assert_same_weights(model, make_model())


def test_transform_record_must_return_the_whole_record():
    plugin = notify("transform_record", lambda self: {"only": 1})
    with pytest.raises(PluginError, match="Return the whole record"):
        fit(make_model(), make_batches(4), plugins=[plugin], progress=False)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_forgotten_hookimpl_is_an_error_for_every_hook(hook):
    plugin = notify(hook, lambda self: None, marked=False)
    with pytest.raises(PluginError, match=f"has '{hook}' without @hookimpl"):
        fit(make_model(), make_batches(4), plugins=[plugin], progress=False)
