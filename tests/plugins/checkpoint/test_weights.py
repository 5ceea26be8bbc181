from functools import partial
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn.utils import prune

from hookfit import HookfitWarning, ResumeError, ResumeWarning, UsageError, hookimpl
from hookfit_checkpoint import Checkpoint, load_weights, tensorfile
from reference import StopAt, assert_same_weights, make_model

LAST = Path("run/checkpoints/step-00000009/model.safetensors")


class Awkward(nn.Module):
    """Tied, sliced and channels-last tensors."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 6), nn.Linear(6, 3)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.register_buffer("table", torch.randn(4, 4))
        self.register_buffer("column", self.table[:, 1])

    def forward(self, x):
        return self.head(self.conv(x.view(-1, 2, 3, 1)).flatten(1))


def test_awkward_tensors_load_with_plain_safetensors(train):
    strides = Awkward(0).conv.weight.stride()
    trained, plain, loaded = train(model=Awkward(0)).model, Awkward(1), Awkward(2)
    plain.load_state_dict(load_file(LAST))
    load_weights(loaded, "run")
    for model in (trained, plain, loaded):
        assert_same_weights(model, trained)
        assert model.head.weight is model.embed.weight
        assert model.conv.weight.stride() == strides


def test_a_file_with_one_name_for_a_tied_tensor_loads():
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    save_model(tied(0), "model.safetensors")
    load_weights(model := tied(1), ".")
    assert_same_weights(model, tied(0))


def test_extra_state_and_other_values_come_back(train):
    class Counting(nn.Linear):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, seen):
            self.seen = seen

    model = Counting(6, 3)
    model.seen = {"shape": (1, 2), "mean": torch.ones(2)}
    train(Checkpoint(monitor="val/loss"), model=model)
    for path in ("run", LAST):
        load_weights(fresh := Counting(6, 3), path)
        assert repr(fresh.seen) == repr(model.seen)


def in_ddp(model, request):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    request.addfinalizer(torch.distributed.destroy_process_group)
    return nn.parallel.DistributedDataParallel(model)


def partly_compiled(model, request):
    model[0] = torch.compile(model[0], backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap", [lambda model, _: torch.compile(model, backend="eager"), partly_compiled, in_ddp]
)
def test_wrapped_models_have_the_plain_keys(train, wrap, request):
    wrapped = train(model=wrap(make_model(), request)).model
    plain = make_model(1)
    plain.load_state_dict(load_file(LAST))
    assert all(map(torch.equal, plain.parameters(), wrapped.parameters()))
    load_weights(wrapped, LAST)


@pytest.mark.parametrize("path", ["run", "run/checkpoints", LAST.parent, LAST])
def test_each_kind_of_path(train, path):
    trained, model = train(model=make_model()).model, make_model(1)
    assert load_weights(model, path) == LAST
    assert_same_weights(model, trained)


def test_what_cannot_be_loaded_changes_nothing(train):
    train(model=nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))
    torch.save({}, "pickled.pt")
    model = make_model(1)
    cases = {"run": "has shape", "absent": "does not exist", "pickled.pt": "as safetensors"}
    for path, message in cases.items():
        with pytest.raises(ResumeError, match=message):
            load_weights(model, path)
    with pytest.raises(UsageError, match="is None until"):
        load_weights(model, Checkpoint().best)
    assert_same_weights(model, make_model(1))


def pretrained(seed=0):
    model = make_model(seed, norm=True)
    model[:2].requires_grad_(False)
    return model


def test_trainable_only_leaves_out_frozen_parameters(train):
    def checkpoint():
        return Checkpoint(trainable_only=True, monitor="val/loss")

    train(checkpoint(), StopAt(4), model=pretrained())
    resumed = train(checkpoint(), model=pretrained())
    assert_same_weights(resumed.model, train(model=pretrained(), run_dir="unbroken").model)
    buffers = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    for file in (LAST, "run/best.safetensors"):
        assert set(load_file(file)) == {"3.weight", "3.bias", *buffers}
    load_weights(model := pretrained(), LAST)
    assert_same_weights(model, resumed.model)
    with pytest.warns(ResumeWarning, match="2 of this model's frozen ones, such as '0.weight'"):
        load_weights(pretrained(1), "run")


def test_trainable_only_keeps_what_was_trained_and_frozen_again(train):
    @hookimpl
    def on_epoch_start(state):
        state.model[0].requires_grad_(state.epoch == 1)

    def run(*plugins, **options):
        checkpoint = Checkpoint(trainable_only=True, every_epochs=None)
        return train(checkpoint, on_epoch_start, *plugins, model=pretrained(), **options).model

    run(StopAt(5))
    run(StopAt(7))
    assert_same_weights(run(), run(run_dir="unbroken"))


def test_trainable_only_keeps_frozen_parameters_that_code_moves(train):
    @hookimpl
    def on_step_end(state):
        weight = state.model[0].weight
        weight.data = weight.data * 0.9

    def run(*plugins, **options):
        checkpoint = Checkpoint(trainable_only=True)
        return train(checkpoint, on_step_end, *plugins, model=pretrained(), **options).model

    run(StopAt(5))
    assert_same_weights(run(), run(run_dir="unbroken"))
    assert {"0.weight", "0.bias"} & set(load_file(LAST)) == {"0.weight"}


def test_trainable_only_keeps_what_was_frozen_between_two_fits(train):
    first = train(Checkpoint(trainable_only=True), model=(model := make_model()), epochs=1)
    model[0].requires_grad_(False)
    train(Checkpoint(trainable_only=True), model=model, resume=first)
    load_weights(loaded := make_model(), "run")
    assert_same_weights(loaded, model)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (torch.save, "a file from torch.save. Load it with"),
        (partial(torch.save, _use_new_zipfile_serialization=False), "a pickle"),
        (lambda _, path: ZipFile(path, "w").writestr("weight.npy", ""), "a zip archive"),
        (lambda _, path: path.write_text('{\n  "weight_map": {}}'), "a JSON text"),
        (lambda _, path: path.write_text("version https://git-lfs.github.com/"), "a Git LFS"),
    ],
)
@pytest.mark.parametrize("name", ["weights.pt", "misnamed.safetensors"])
def test_a_file_of_another_format_is_named_and_not_called_damaged(write, kind, name):
    write(make_model().state_dict(), Path(name))
    with pytest.raises(ResumeError, match=f"^{name} cannot be read as safetensors: it is {kind}"):
        load_weights(make_model(), name)


def test_a_cut_safetensors_file_is_called_damaged():
    save_model(make_model(), "weights")
    Path("weights").write_bytes(Path("weights").read_bytes()[:-1])
    with pytest.raises(ResumeError, match="is damaged"):
        load_weights(make_model(), "weights")


def prune_first(model):
    prune.l1_unstructured(model[0], "weight", 0.5)


def grow(model):
    model.insert(0, nn.Linear(6, 6).requires_grad_(False))


def swap_a_layer(model):
    model[1] = nn.GroupNorm(1, 8).requires_grad_(False)


def add_mask(model):
    model[0].register_buffer("mask", torch.tensor([0.0, float("-inf")]))


def add_lora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], r=2), model)
    model[3].requires_grad_(True)


@pytest.mark.filterwarnings("ignore:.*the run changed model.peft_config")
@pytest.mark.parametrize("change", [prune_first, grow, swap_a_layer, add_mask, add_lora])
@pytest.mark.parametrize("options", [{}, {"trainable_only": True, "background": True}])
def test_a_model_that_is_changed_in_mid_run_is_saved(train, change, options):
    @hookimpl
    def on_epoch_start(state):
        if state.epoch == 2:
            change(state.model)

    state = train(Checkpoint(monitor="val/loss", **options), on_epoch_start, model=pretrained())
    change(changed := pretrained())
    load_weights(changed, LAST)
    assert_same_weights(changed, state.model)
    with pytest.raises(ResumeError, match=r"'[0-4]\.[a-zA-Z_.]+' (is|has)"):
        load_weights(pretrained(), LAST)


def test_a_parameter_that_is_added_with_infinities_is_not_saved(train):
    @hookimpl
    def on_epoch_end(state):
        state.model.added = nn.Parameter(torch.tensor(float("inf")))

    with pytest.warns(HookfitWarning, match="'added' holds NaN or infinity"):
        train(on_epoch_end, epochs=1)


def test_every_dtype_that_is_written_can_be_read(train):
    def model():
        model = make_model()
        for index, dtype in enumerate(tensorfile._DTYPES):
            model.register_buffer(f"buffer{index}", torch.zeros(3, dtype=dtype))
        return model

    trained = model()
    for buffer in trained.buffers():
        buffer.copy_(torch.tensor([0, 1, 1]))
    train(Checkpoint(monitor="val/loss"), model=trained, epochs=1)
    load_weights(loaded := model(), "run")
    assert [each.tolist() for each in loaded.buffers()] == [[0, 1, 1]] * len(tensorfile._DTYPES)
