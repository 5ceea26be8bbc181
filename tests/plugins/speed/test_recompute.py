import copy
import random

import pytest
import torch
from small_memory import SmallMemory
from torch import nn

from hookfit import UsageError, fit, hookimpl
from hookfit_speed import AMP, Compile, MicroBatch, Recompute
from reference import assert_same_weights, hand_loop, make_batches, sgd


class Block(nn.Module):
    """It draws from three generators, and changes buffers that its output depends on."""

    def __init__(self):
        super().__init__()
        self.wide = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 48))
        self.rest = nn.Sequential(nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(0.2), nn.Linear(48, 6))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, *, scale):
        noise = torch.rand(48, generator=self.generator) * random.random()
        return x + scale * self.rest(self.wide(x) * noise)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.layers, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(6, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, scale=0.5)
        return self.head(x)


def train(model, data, *plugins, **options):
    return fit(model, data, optimizer=sgd, plugins=plugins, progress=False, **options).model


@pytest.mark.parametrize("blocks", ["layers.*", "layers", Block, ["layers.1", nn.BatchNorm1d]])
def test_the_weights_and_buffers_are_those_of_the_hand_loop(blocks):
    data = make_batches(8, 8, 5)
    model = train(Stack(), data, Recompute(blocks))
    assert_same_weights(model, hand_loop(Stack(), data))
    assert model.layers[1].rest[0].num_batches_tracked == 3


def test_under_autocast():
    data = make_batches(8, 8)
    model = train(Stack(), data, AMP("bf16"), Recompute(Block))
    assert_same_weights(model, train(Stack(), data, AMP("bf16")))


class SavedBytes:
    """Counts the activations that a forward pass saves for the backward pass."""

    @hookimpl(wrapper=True)
    def run_forward(self, state):
        weights = {each.untyped_storage().data_ptr() for each in state.parameters()}
        saved = {}

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = yield
        self.total = sum(size for pointer, size in saved.items() if pointer not in weights)
        return output


def test_only_the_inputs_of_the_blocks_are_saved():
    data = make_batches(64)
    train(Stack(), data, plain := SavedBytes())
    train(Stack(), data, Recompute("layers.*"), fewer := SavedBytes())
    assert 4 * 64 * 6 * 4 <= fewer.total < plain.total / 10


def test_a_block_that_keeps_plain_state_is_repeated_as_it_was():
    class Restless(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.calls, self.recent, self.mean = 0, [0.0, 0.0], torch.zeros(6)

        def forward(self, x):
            self.calls += 1
            self.recent[:] = self.recent[1], x.mean().item()
            self.mean += x.detach().mean(0)
            return super().forward((x - self.mean) * self.calls + self.recent[0]).tanh()

    def train(*plugins):
        torch.manual_seed(0)
        block = Restless()
        model = nn.Sequential(block, block, nn.Linear(6, 3))
        return fit(model, make_batches(4, 4, 4), plugins=plugins, progress=False).model

    recomputed = train(Recompute("0"))
    assert_same_weights(recomputed, train())
    assert recomputed[0].calls == 6


def test_names_stay_a_copy_is_independent_and_all_is_undone_after_an_error():
    @hookimpl
    def on_step_end(state):
        assert list(state.model.state_dict()) == keys
        twin, x = copy.deepcopy(state.model), torch.ones(2, 6)
        state.model.zero_grad()
        twin(x).sum().backward()
        assert all(each.grad is None for each in state.model.parameters())
        raise KeyError

    model = Stack()
    keys, attributes = list(model.state_dict()), [set(vars(each)) for each in model.modules()]
    with pytest.raises(KeyError):
        train(model, make_batches(8), Recompute(Block), Recompute("layers.0"), on_step_end)
    assert [set(vars(each)) for each in model.modules()] == attributes


def test_a_language_model_that_fills_a_cache():
    transformers = pytest.importorskip("transformers")

    def run(*plugins):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 11}
        config = transformers.LlamaConfig(
            num_hidden_layers=2, num_attention_heads=2, attention_dropout=0.1, **sizes
        )
        data = [{"input_ids": each, "labels": each} for each in torch.randint(11, (2, 3, 5))]
        return train(transformers.LlamaForCausalLM(config), data, *plugins)

    assert_same_weights(run(Recompute("model.layers.*")), run())


def small(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Sequential(*layers), nn.Linear(8, 3))


def test_with_compile_and_with_a_lazy_layer():
    def model(layer):
        return small(layer, nn.BatchNorm1d(8), nn.Tanh())

    data, plugins = make_batches(8, 8), [Recompute("1"), Compile(backend="aot_eager")]
    expected = hand_loop(model(nn.Identity()), data)
    assert_same_weights(train(model(nn.Identity()), data, *plugins), expected, atol=1e-6)
    expected = hand_loop(model(nn.LazyLinear(8)), data)
    assert_same_weights(train(model(nn.LazyLinear(8)), data, Recompute("1")), expected)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_with_micro_batch(where):
    def model(rows):
        return small(nn.Tanh(), SmallMemory(rows, where), nn.LayerNorm(8))

    data = make_batches(24, 24)
    trained = train(model(5), data, Recompute("1"), MicroBatch())
    assert_same_weights(trained, hand_loop(model(1000), data), atol=1e-6)


def test_a_block_that_changes_its_input_is_refused():
    with pytest.raises(UsageError, match="block '1': it changes its input in place"):
        train(small(nn.Dropout(inplace=True), nn.Tanh()), make_batches(8), Recompute("1"))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (["head", "layer.*"], r"Recompute\('layer\.\*'\) matches no block.*layers\.2"),
        (nn.Conv2d, r"Recompute\(Conv2d\) matches no block.*Block"),
        ([], "Pass a module's name"),
        (nn.Tanh(), "Pass a module's name"),
    ],
)
def test_blocks_that_are_not_found(blocks, message):
    with pytest.raises(UsageError, match=message):
        train(Stack(), make_batches(8), Recompute(blocks))
