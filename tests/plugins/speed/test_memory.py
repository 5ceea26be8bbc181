"""A fit that was dropped frees its tensors at once, without the cycle collector."""

import gc
import weakref

import pytest
from torch.utils.data import DataLoader, TensorDataset

from hookfit import fit, hookimpl
from hookfit_speed import AMP, ChannelsLast, Compile, FastBatches, Profile
from hookfit_speed.prefetch import prefetched
from reference import make_model, make_tensors


@hookimpl(specname="transform_data")
def prefetch_on_the_cpu(state, data):
    return prefetched(data, state.device)


PLUGINS = {
    "bf16": AMP,
    "fp16": lambda: AMP("fp16", init_scale=2.0**20),
    "channels-last": ChannelsLast,
    "compile": lambda: Compile(backend="eager"),
    "fast-batches": FastBatches,
    "resident": lambda: FastBatches(resident=True),
    "prefetch": lambda: prefetch_on_the_cpu,
    "profile": Profile,
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [7, None])
@pytest.mark.parametrize("name", PLUGINS)
def test_a_dropped_fit_is_freed_although_its_plugin_is_kept(name, steps):
    plugin = PLUGINS[name]()

    def run():
        model, (x, y) = make_model(), make_tensors(20)
        data = DataLoader(TensorDataset(x, y), 4, shuffle=True)
        state = fit(model, data, val=data, epochs=2, steps=steps, plugins=[plugin], progress=False)
        weight = model[0].weight
        return list(map(weakref.ref, (weight, state.optimizers[0].state[weight]["exp_avg"], x)))

    run()  # First imports and compilation leave garbage of their own.
    gc.collect()
    gc.disable()
    try:
        assert [each() is None for each in run()] == [True] * 3
    finally:
        gc.enable()
