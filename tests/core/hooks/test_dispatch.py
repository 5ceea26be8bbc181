import dataclasses
import math
import types

import pytest
import torch

from hookfit import (
    Output,
    PluginError,
    SkipStep,
    accuracy,
    evaluate,
    fit,
    hookimpl,
    hookspec,
    init,
    predict,
)
from reference import HOOKS, assert_same_weights, hand_loop, make_batches, make_model, sgd


def train(plugins, data=None, **options):
    data = data or make_batches(4)
    return fit(make_model(), data, optimizer=sgd, plugins=plugins, progress=False, **options)


def tracers(log):
    def tracer(hook):
        def note():
            log.append(hook)

        def wrap():
            log.append(f"<{hook}")
            result = yield
            log.append(f"{hook}>")
            return result

        wrapper = hook.startswith("run_")
        return hookimpl(specname=hook, wrapper=wrapper)(wrap if wrapper else note)

    return [tracer(hook) for hook in HOOKS]


def test_the_exact_sequence_of_hooks():
    log = []
    options = {"accumulate": 2, "log_every_steps": 2, "val_every_steps": 1}
    train(tracers(log), make_batches(4, 4, 4), val=make_batches(4), **options)
    forward = "transform_batch <run_forward run_forward>"
    backward = "<run_backward run_backward> on_batch_end"
    batch, one_of_two = f"{forward} {backward}", f"{forward} on_split_loss {backward}"
    update = "on_gradients <run_optimizer run_optimizer> on_step_end"
    record = "transform_record on_record"
    boundary = "get_stop_reason on_save_point"
    validation = f"""<run_pause <run_validation
        {forward} on_batch_end {record} run_validation> run_pause>"""
    expected = f"""
        get_world transform_model get_modules transform_data transform_feed transform_data
        on_fit_setup get_snapshot on_fit_start
        on_epoch_start
        {one_of_two} {one_of_two} {update} {validation} {boundary}
        {batch} {update} {record} {boundary}
        {validation} on_epoch_end {boundary}
        on_fit_end
    """
    assert log == expected.split()


@pytest.mark.parametrize("function", [evaluate, predict])
def test_inference_fires_no_setup_record_or_save_hook(function):
    log = []
    function(make_model(), make_batches(4), plugins=tracers(log), progress=False)
    work = "<run_validation transform_batch <run_forward run_forward> on_batch_end run_validation>"
    if function is evaluate:
        work = f"<run_pause {work} run_pause> on_scores"
    assert log == f"get_world transform_model transform_data {work}".split()


def test_what_state_says_inside_a_window():
    seen = []

    @hookimpl
    def on_batch_end(state):
        seen.append((state.split, state.epoch, state.step, state.batch_index, state.accumulating))

    train([on_batch_end], make_batches(4, 4, 4), accumulate=2, val=make_batches(4, 4))
    assert seen == [
        ("train", 1, 1, 0, True),
        ("train", 1, 1, 1, False),
        ("train", 1, 2, 2, False),
        ("val", 1, 2, 0, False),
        ("val", 1, 2, 1, False),
    ]


@pytest.mark.parametrize("wrapped", [False, True])
def test_order_is_tier_then_list_position(wrapped):
    log = []

    def event(name, **options):
        return hookimpl(specname="on_fit_start", **options)(lambda: log.append(name))

    @hookimpl(wrapper=True)
    def on_fit_start():  # Its presence sends the call through pluggy's own loop.
        yield

    last, first = {"trylast": True}, {"tryfirst": True}
    plugins = [event(5, **last), event(3), event(1, **first), event(6, **last), event(4)]
    train([*plugins, event(2, **first), *[on_fit_start] * wrapped])
    assert log == [1, 2, 3, 4, 5, 6]


def test_the_first_wrapper_is_outermost():
    log = []

    def wrapper(name, **options):
        @hookimpl(wrapper=True, **options)
        def run_backward():
            log.append(name)
            yield
            log.append(-name)

        return run_backward

    train([wrapper(4, trylast=True), wrapper(2), wrapper(3), wrapper(1, tryfirst=True)])
    assert log == [1, 2, 3, 4, -4, -3, -2, -1]


def test_a_wrapper_sees_errors_from_within():
    seen = []

    @hookimpl(wrapper=True)
    def run_forward():
        try:
            return (yield)
        except ZeroDivisionError as error:
            seen.append(error)
            raise

    with pytest.raises(ZeroDivisionError) as caught:
        train([run_forward], loss=lambda prediction, target: 1 / 0)
    assert seen == [caught.value] and not hasattr(caught.value, "__notes__")


def test_transforms_are_chained_and_none_keeps_the_value():
    def step(change):
        return hookimpl(specname="transform_batch")(lambda batch: change(*batch))

    ((x, y),) = make_batches(4)
    changes = [lambda x, y: (x + 1, y), lambda x, y: None, lambda x, y: (x * 3, y)]
    state = train([step(change) for change in changes])
    assert_same_weights(state.model, hand_loop(make_model(), [((x + 1) * 3, y)]))


def test_transform_record_derives_values():
    @hookimpl
    def transform_record(record):
        return {**record, "train/ppl": torch.tensor(record["train/loss"]).exp(), "note": "ok"}

    (record,) = train([transform_record]).history
    assert type(record["train/ppl"]) is float and record["note"] == "ok"
    assert record["train/ppl"] == pytest.approx(math.exp(record["train/loss"]))


def test_transform_model_wraps_but_state_model_stays_the_callers():
    @hookimpl
    def transform_model(model):
        return torch.nn.Sequential(model, torch.nn.Tanh())

    expected = hand_loop(transform_model(make_model()), make_batches(4))[0]
    assert_same_weights(train([transform_model]).model, expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_replaced_backward_runs_once(wrapped):
    @hookimpl
    def run_backward(loss):
        (loss * 2).backward(retain_graph=True)

    @hookimpl(specname="run_backward", wrapper=True)
    def around():
        yield

    def doubled(prediction, target):
        return torch.nn.functional.cross_entropy(prediction, target) * 2

    state = train([run_backward, *[around] * wrapped])
    assert_same_weights(state.model, hand_loop(make_model(), make_batches(4), loss=doubled))


def test_every_form_of_plugin():
    log = []

    @dataclasses.dataclass
    class Equal:
        @property
        def trap(self):
            raise AssertionError("properties must not run")

        @hookimpl
        def on_step_end(self, *, state, skipped=None, prefix="kept"):
            log.append((prefix, state.step, skipped))

    class Static:
        @staticmethod
        @hookimpl
        def on_epoch_start(**arguments):
            log.append(list(arguments))

        @hookimpl
        @classmethod
        def on_epoch_end(cls):
            log.append(cls.__name__)

        @hookimpl(optionalhook=True)
        def on_something_from_an_absent_plugin(self):
            raise AssertionError

    module = types.ModuleType("my_hooks")
    module.on_fit_end = hookimpl(lambda error: log.append(error))
    state = train([Equal(), Equal(), Static(), module])
    assert log == [["state"], ("kept", 1, False), ("kept", 1, False), "Static", None]
    assert list(state.hooks.plugins) == ["Equal", "Equal#2", "Static", "my_hooks"]


def test_a_plugin_may_declare_hooks():
    class Specs:
        @hookspec
        def on_milestone(self, state, name): ...

        @hookspec(firstresult=True)
        def get_title(self): ...

        @hookspec
        def transform_title(self, state, title): ...

    class Declaring:
        hookspecs = Specs

    class Using:
        def __init__(self, mark):
            self.mark = mark

        @hookimpl
        def on_milestone(self, name):
            return name + self.mark

        @hookimpl
        def get_title(self):
            return self.mark

        @hookimpl
        def transform_title(self, title):
            return title + self.mark

    state = init(make_model(), plugins=[Using("a"), Declaring(), Using("b"), Declaring()])
    assert state.hooks.on_milestone(state=state, name="x") == ["xa", "xb"]
    assert state.hooks.get_title() == "a"
    assert state.hooks.transform_title(state=state, title="x") == "xab"
    with pytest.raises(AttributeError, match="Did you mean 'on_milestone'"):
        state.hooks.on_milestones  # noqa: B018


def test_a_retired_hook_is_no_longer_called():
    class Counter:
        def __init__(self, last_step):
            self.last_step, self.forwards, self.steps = last_step, 0, 0

        @hookimpl(wrapper=True)
        def run_forward(self):
            self.forwards += 1
            return (yield)

        @hookimpl
        def on_step_end(self, state):
            self.steps += 1
            if state.step == self.last_step:
                state.hooks.retire(self, "run_forward")
                state.hooks.retire(self, "run_forward")  # As a nested call of the hook would.
                with pytest.raises(PluginError, match="hooks that it has"):
                    state.hooks.retire(self, "run_backward")

    counters = [Counter(2), Counter(None)]
    fit(make_model(), make_batches(2, 2, 2, 2), plugins=counters)
    assert [(each.forwards, each.steps) for each in counters] == [(2, 4), (4, 4)]


def test_intercept_surrounds_each_implementation():
    seen = []

    class Spy:
        @hookimpl
        def on_fit_setup(self, state):
            def interceptor(plugin, hook, function):
                return lambda *values: seen.append((plugin, hook)) or function(*values)

            state.hooks.intercept(interceptor)

    @hookimpl
    def get_stop_reason():
        return "now"

    assert train([Spy(), get_stop_reason]).stop_reason == "now"
    assert seen == [("get_stop_reason", "get_stop_reason")]


def test_an_error_in_a_hook_keeps_its_type_and_names_its_source():
    class Broken:
        @hookimpl
        def on_step_end(self):
            raise KeyError("oops")

    with pytest.raises(KeyError) as caught:
        train([Broken()])
    assert caught.value.__notes__ == ["Raised in: Plugin 'Broken', hook 'on_step_end'"]


@pytest.mark.parametrize("hook", ["on_epoch_start", "on_step_end", "transform_batch"])
def test_a_skip_where_there_is_no_step(hook):
    @hookimpl(specname=hook)
    def skip():
        raise SkipStep

    with pytest.raises(PluginError, match=f"'skip' raised SkipStep in '{hook}'"):
        train([skip], val=make_batches(4))


def test_a_wrapper_may_supply_the_loss_of_unlabelled_batches():
    @hookimpl(wrapper=True)
    def run_forward():
        output = yield
        return Output(output.prediction.square().mean()) if output.loss is None else output

    ((x, y),) = make_batches(4)
    expected = hand_loop(make_model(), [(x, y)], loss=lambda p, y: p.square().mean())
    state = train([run_forward], [x], val=[(x, y)], metrics={"acc": accuracy})
    assert_same_weights(state.model, expected)
    assert "val/acc" in state.history[0] and "train/acc" not in state.history[0]


def test_a_transform_can_be_wrapped_and_the_wrapper_must_return():
    def run(returns):
        @hookimpl(wrapper=True, specname="transform_record")
        def outer():
            record = yield
            return {**record, "doubled": 2 * record["one"]} if returns else None

        @hookimpl
        def transform_record(record):
            return {**record, "one": 1}

        return train([outer, transform_record])

    assert run(returns=True).history[-1]["doubled"] == 2
    with pytest.raises(PluginError, match="the wrapper returned nothing"):
        run(returns=False)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_epoch_start", "on_gradients", "on_record"])
def test_a_stop_iteration_passes_through_wrappers_as_it_is(hook):
    def exhausted():
        next(iter([]))

    with pytest.raises(StopIteration) as raised:
        train([hookimpl(specname=hook)(exhausted)])
    assert raised.value.__notes__ == [f"Raised in: Plugin 'exhausted', hook {hook!r}"]


def test_a_hook_may_call_itself_for_a_second_loss():
    @hookimpl(wrapper=True)
    def run_backward(state, loss):
        if loss.grad_fn.name() != "SumBackward0":
            state.hooks.run_backward(state=state, loss=state.model[0].bias.sum())
        return (yield)

    expected = make_model()

    def with_penalty(prediction, target):
        return torch.nn.functional.cross_entropy(prediction, target) + expected[0].bias.sum()

    hand_loop(expected, make_batches(4), loss=with_penalty)
    assert_same_weights(train([run_backward]).model, expected, atol=1e-7)


def test_an_interceptor_is_asked_once_for_each_implementation():
    asked = []

    class Intercepting:
        @hookimpl
        def on_fit_setup(self, state):
            state.hooks.intercept(lambda plugin, hook, function: asked.append(hook) or function)

        @hookimpl
        def on_step_end(self): ...

    train([Intercepting()], make_batches(4, 4, 4))
    assert sorted(asked) == ["on_fit_setup", "on_step_end"]
