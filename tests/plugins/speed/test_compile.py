import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from hookfit import UsageError, accuracy, evaluate, fit, hookimpl, plugin, predict, snapshot
from hookfit_speed import AMP, Compile, FastBatches, Profile
from reference import StopAt, assert_same_weights, hand_loop, make_loader, make_model, sgd


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("others", [[], [AMP("fp16"), FastBatches(), Profile()]])
def test_one_graph_for_training_one_for_inference_and_no_break(others):
    backend, model = CompileCounter(), make_model(dropout=0.2, norm=True)
    options = {"plugins": [Compile(backend=backend), *others], "progress": False}
    training = {"accumulate": 2, "metrics": {"acc": accuracy}, "log_every_steps": 1, **options}

    state = fit(model, make_loader(shuffle=True), epochs=2, **training)
    assert backend.frame_count == 1
    validating = {"val": make_loader(8), "val_every_steps": 2}
    fit(model, make_loader(shuffle=True), epochs=4, resume=state, **validating, **training)
    evaluate(model, make_loader(8), **options)
    predict(model, make_loader(8), **options)
    assert backend.frame_count == counters["stats"]["unique_graphs"] == 2
    assert not counters["graph_break"]


def test_it_is_the_hand_loop_around_a_compiled_model_and_resumes_exactly():
    def run(*plugins, seed=0, **options):
        model, data = make_model(seed, dropout=0.2), make_loader(shuffle=True)
        plugins = [plugin("compile", backend="aot_eager", fullgraph=True), *plugins]
        state = fit(model, data, optimizer=sgd, epochs=2, plugins=plugins, **options)
        assert state.model is model
        return state

    expected = make_model(dropout=0.2)
    hand_loop(torch.compile(expected, backend="aot_eager"), make_loader(shuffle=True), epochs=2)
    assert_same_weights(run().model, expected)
    saved = snapshot(run(StopAt(7)))
    assert list(saved["model"]) == list(expected.state_dict())
    assert_same_weights(run(seed=9, resume=saved).model, expected)


def test_options_reach_the_compiler_after_other_plugins_wrapped_the_model():
    seen = []

    def backend(graph, inputs, mode):
        seen.append((mode, "softmax" in graph.code))
        return graph

    @hookimpl
    def transform_model(model):
        return torch.nn.Sequential(model, torch.nn.LogSoftmax(1))

    def run(*plugins):
        return fit(make_model(), make_loader(), accumulate=2, plugins=[*plugins, transform_model])

    # This mode also turns on the hooks for CUDA graphs, which must change no weight.
    assert_same_weights(run(Compile(backend=backend, mode="reduce-overhead")).model, run().model)
    assert seen == [("reduce-overhead", True)]


def test_bad_options():
    with pytest.raises(UsageError, match=r"got mod=.*mode"):
        Compile(mod="default")
    for flag in ("fullgraph", "dynamic", "disable"):
        with pytest.raises(UsageError, match=f"{flag}='false'. is text"):
            Compile(**{flag: "false"})
    for options in ({"backend": "inducter"}, {"mode": "quick"}):
        with pytest.raises(UsageError, match="refuses the options"):
            fit(make_model(), make_loader(), plugins=[Compile(**options)])


@pytest.mark.cuda
@pytest.mark.parametrize("accumulate", [1, 3])
def test_cuda_graphs(accumulate):
    def run(*plugins):
        options = {"val": make_loader(8), "epochs": 3, "accumulate": accumulate, "device": "cuda"}
        return fit(make_model(), make_loader(24), optimizer=sgd, plugins=plugins, **options).model

    assert_same_weights(run(Compile(mode="reduce-overhead")), run(), atol=1e-4)
    assert not counters["inductor"]["cudagraph_skips"]
