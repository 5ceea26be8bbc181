"""QLoRA, and other models with the 4-bit layers of the real bitsandbytes."""

import bitsandbytes as bnb
import peft
import pytest
import torch
from plugins.transformers.models import batches, in_four_bits
from plugins.transformers.runs import assert_equal, best_loss, train, val_batch
from safetensors.torch import load_file, save_file
from torch import nn

from hookfit import ResumeError, UsageError, evaluate, fit, get_weights, set_weights
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_recipes import EMA, EarlyStop
from reference import StopAt, adam, timeless

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def qlora(nested=True):
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
    return peft.get_peft_model(in_four_bits(nested), config).train()


@pytest.mark.parametrize(("nested", "trainable_only"), [(False, False), (True, True)])
def test_a_resumed_run_equals_a_hand_loop_that_never_validated(nested, trainable_only):
    optimizer = adam(expected := qlora(nested))
    for batch in batches() * 3:
        optimizer.zero_grad()
        expected(**batch).loss.backward()
        optimizer.step()

    def run(*plugins):
        return train(qlora(nested), EMA(0.5), *plugins, optimizer=adam)

    run(Checkpoint(trainable_only=trainable_only), StopAt(3))
    resumed = run(checkpoint := Checkpoint(trainable_only=trainable_only))
    assert resumed.resumed and not resumed.inexact
    assert_equal(resumed.model.state_dict(), expected.state_dict())
    assert timeless(resumed.history) == timeless(run().history)
    saved = load_file(checkpoint.last / "model.safetensors")
    assert any("absmax" in name for name in saved) != trainable_only


def test_the_best_weights_come_back():
    stop = EarlyStop("val/score", mode="max", restore_best=True)
    state = train(qlora(), stop, Checkpoint(monitor="val/score", mode="max"))
    load_weights(loaded := qlora(), "run")
    for model in (state.model, loaded):
        assert evaluate(model, [val_batch()], progress=False)["loss"] == best_loss(state)


def layers(seed, **options):
    torch.manual_seed(seed)
    return nn.Sequential(bnb.nn.Linear4bit(64, 64, **options), nn.Linear(64, 3)).to("cpu")


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_takes_the_scales_of_another_with_its_bits(nested):
    source, model = (layers(seed, compress_statistics=nested) for seed in (0, 1))
    set_weights(model, get_weights(source))
    x = torch.randn(2, 64)
    assert_equal(model(x), source(x))


def test_bits_of_another_kind_are_never_loaded():
    save_file(layers(0, quant_type="nf4").state_dict(), "nf4.safetensors")
    model = layers(1, quant_type="fp4")
    with pytest.raises(ResumeError, match="bitsandbytes__nf4' is not in the model"):
        load_weights(model, "nf4.safetensors")
    assert "0.weight" in load_weights(model, "nf4.safetensors", partial=True)
    x = torch.randn(2, 64)
    assert_equal(model[0].weight.data, layers(1, quant_type="fp4")[0].weight.data)
    assert_equal(model[1](x), layers(0, quant_type="nf4")[1](x))


def test_a_layer_is_not_repacked_in_a_run_and_is_refused_if_it_was():
    model, data = layers(0), [(torch.randn(4, 64), torch.randint(3, (4,)))]
    model[0].support_avx512bf16_for_cpu = True  # As on a CPU that has it.
    evaluate(model, data, progress=False)
    fit(model, data, val=data, epochs=2, progress=False)
    assert model[0].support_avx512bf16_for_cpu
    assert_equal(model[0].weight.data, layers(0)[0].weight.data)

    weight = model[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(UsageError, match="repacked the 4-bit layer '0'"):
        fit(model, data, progress=False)
