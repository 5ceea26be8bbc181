import peft
import pytest
import torch
import transformers as hf
from plugins.transformers.models import in_four_bits, loss_of, pretrained
from plugins.transformers.runs import FOLDER, assert_equal, best_loss, train, val_batch

from hookfit import UsageError, evaluate
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EMA
from hookfit_transformers import SavePretrained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", **options}
    return peft.LoraConfig(r=2, lora_alpha=32, **options)


def best():
    return Checkpoint(monitor="val/score", mode="max", trainable_only=True)


MERGEABLE = {
    "lora": ("llama", lora),
    "dora": ("llama", lambda: lora(use_dora=True)),
    "biases": ("gpt2", lambda: lora(bias="all")),
    "tied head": ("gpt2", lambda: lora(target_modules=["c_attn", "lm_head"])),
    "new head": ("bert", lambda: lora(task_type="SEQ_CLS")),
    "ia3": ("llama", lambda: peft.IA3Config(task_type="CAUSAL_LM")),
}
PROMPTS = {
    "p-tuning": (
        "llama",
        lambda: peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8
        ),
    )
}


@pytest.mark.parametrize("kind", MERGEABLE | PROMPTS)
def test_the_adapter_scores_the_best_validation_loss(kind):
    name, config = (MERGEABLE | PROMPTS)[kind]
    model = peft.get_peft_model(pretrained(name), config())
    state = train(model, best(), EMA(0.5), SavePretrained(), name=name)
    loaded = peft.PeftModel.from_pretrained(pretrained(name), FOLDER)
    assert loss_of(loaded, val_batch(name)) == best_loss(state)
    assert not (FOLDER / "model.safetensors").exists()


@pytest.mark.parametrize("kind", MERGEABLE)
def test_the_merged_model_does_too_and_the_trained_one_is_untouched(kind):
    name, config = MERGEABLE[kind]
    plain = train(peft.get_peft_model(pretrained(name), config()), name=name).model
    model = peft.get_peft_model(pretrained(name), config())
    state = train(model, best(), SavePretrained(merge=True), name=name)
    loaded = type(model.get_base_model()).from_pretrained(FOLDER)
    assert not (FOLDER / "adapter_config.json").exists()
    assert loss_of(loaded, val_batch(name)) == best_loss(state)
    assert_equal(model.state_dict(), plain.state_dict())
    assert loss_of(model, val_batch(name)) == loss_of(plain, val_batch(name))
    assert model.config.to_dict() == plain.config.to_dict()


@pytest.mark.parametrize("added_by", ["peft", "transformers"])
def test_weights_that_trained_outside_the_adapter_go_with_it(added_by):
    model = pretrained()
    if added_by == "peft":
        model = peft.get_peft_model(model, lora())
    else:
        model.add_adapter(lora())
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= "norm" in name
    state = train(model, best(), SavePretrained())
    for loaded in (
        peft.PeftModel.from_pretrained(pretrained(), FOLDER),
        hf.AutoModelForCausalLM.from_pretrained(FOLDER),
    ):
        assert loss_of(loaded, val_batch()) == best_loss(state)


@pytest.mark.parametrize("has_default", [False, True])
def test_the_adapter_in_use_is_the_folders_own_whatever_its_name(has_default):
    model = peft.get_peft_model(pretrained(), lora(), adapter_name="mine")
    if has_default:
        model.add_adapter("default", lora())
    state = train(model, best(), SavePretrained())
    loaded = peft.PeftModel.from_pretrained(pretrained(), FOLDER)
    assert loss_of(loaded, val_batch()) == best_loss(state)
    assert (FOLDER / "default/adapter_model.safetensors").exists() == has_default


def test_running_statistics_go_with_the_adapter():
    config = peft.LoraConfig(target_modules=["convolution"], modules_to_save=["classifier"])
    model = peft.get_peft_model(pretrained("resnet"), config)
    state = train(model, best(), SavePretrained(), name="resnet")
    loaded = peft.PeftModel.from_pretrained(pretrained("resnet"), FOLDER)
    assert loss_of(loaded, val_batch("resnet")) == best_loss(state)


@pytest.mark.parametrize("merge", [False, True])
def test_qlora(merge):
    model = peft.get_peft_model(in_four_bits(nested=True), lora())
    state = train(model, best(), EMA(0.5), SavePretrained(merge=merge))
    if merge:
        loaded = hf.AutoModelForCausalLM.from_pretrained(FOLDER)
        assert {each.dtype for each in loaded.parameters()} == {torch.float32}
    else:
        loaded = peft.PeftModel.from_pretrained(in_four_bits(nested=True), FOLDER)
    assert evaluate(loaded, [val_batch()], progress=False)["loss"] == best_loss(state)
    plain = train(peft.get_peft_model(in_four_bits(nested=True), lora())).model
    assert_equal(model.state_dict(), plain.state_dict())
    assert model.is_quantized


def test_an_adapter_that_cannot_be_merged_is_refused_at_the_start():
    with pytest.raises(UsageError, match="Without merge="):
        train(
            peft.get_peft_model(pretrained(), PROMPTS["p-tuning"][1]()), SavePretrained(merge=True)
        )
    (model := pretrained()).add_adapter(lora())
    with pytest.raises(UsageError, match="get_peft_model"):
        train(model, SavePretrained(merge=True))
