"""Device placement. Meta tensors hold no values, so any wait for one is an error."""

import pytest
import torch
from torch import nn

from hookfit import accuracy, evaluate, fit, hookimpl, init, predict, snapshot, train_step
from reference import (
    StopAt,
    adam,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    sgd,
)
from stand_in.waits import count_waits


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("class_weights", [None, torch.ones(3)])
def test_a_step_never_reads_from_the_device(resident, class_weights):
    seen = set()

    class Watch:
        @hookimpl
        def get_modules(self):
            return {"extra": nn.Linear(1, 1)}

        @hookimpl
        def on_batch_end(self, state, batch, output):
            tensors = [*batch, output.loss, *state.modules["extra"].parameters()]
            seen.update(tensor.device.type for tensor in tensors)
            state.log("again", output.loss)

    batches = make_batches(4, 2)
    if resident:
        batches = [(x.to("meta"), y.to("meta")) for x, y in batches]
    state = init(
        make_model(),
        loss=nn.CrossEntropyLoss(class_weights),
        optimizer=sgd,
        metrics={"acc": accuracy},
        device="meta",
        check_finite=False,
        plugins=[Watch()],
    )
    state = train_step(train_step(state, *batches), batches[0])
    assert (seen, state.step, state.device.type) == ({"meta"}, 2, "meta")
    with pytest.raises(RuntimeError, match="meta"):  # So a read would have been noticed.
        snapshot(state)


def test_the_move_comes_after_tryfirst_and_before_the_rest():
    seen = []

    def watcher(**order):
        @hookimpl(**order)
        def transform_model(model):
            seen.append(model[0].weight.device.type)

        return transform_model

    init(make_model(), device="meta", plugins=[watcher(), watcher(tryfirst=True)])
    assert seen == ["cpu", "meta"]


def test_the_default_device_is_the_models():
    assert init(make_model().to("meta")).device.type == "meta"


def test_auto_takes_an_accelerator_if_there_is_one():
    on_cpu = init(make_model(), device="auto").device.type == "cpu"
    assert on_cpu != torch.accelerator.is_available()


def test_cuda_matches_the_hand_loop(device):
    data, model = make_batches(4, 4, 2), make_model(dropout=0.3)
    fit(model, data, optimizer=sgd(model), val=data, epochs=2, device=device)
    on_device = [(x.to(device), y.to(device)) for x, y in data]
    assert_same_weights(model, hand_loop(make_model(dropout=0.3).to(device), on_device, epochs=2))
    assert predict(model, data).is_cpu
    assert evaluate(model, data) == evaluate(model, on_device)


def test_cuda_steps_do_not_synchronise(device):
    batches = [(x.pin_memory(), y.pin_memory()) for x, y in make_batches(4, 2)]
    state = init(make_model(), metrics={"acc": accuracy}, device=device, check_finite=False)
    state = train_step(state, *batches)
    with count_waits(device) as waits:
        assert train_step(state, *batches).step == 2
    assert not waits


def test_cuda_resumes_exactly(device):
    def run(seed, **options):
        model, data = make_model(seed, dropout=0.3), make_loader(shuffle=True)
        return fit(model, data, optimizer=adam, epochs=2, device=device, **options)

    resumed = run(1, resume=snapshot(run(0, plugins=[StopAt(7)])))
    assert_same_weights(resumed.model, run(0).model)
