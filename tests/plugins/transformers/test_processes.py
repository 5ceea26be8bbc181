import os
from pathlib import Path

import peft
import pytest
import transformers as hf
from plugins.distributed.ranks import launch, rank
from plugins.transformers.models import build, loss_of, pretrained
from plugins.transformers.runs import FOLDER, best_loss, train, val_batch

from hookfit import HookfitError
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_distributed import FSDP
from hookfit_recipes import EMA
from hookfit_transformers import SavePretrained

pytestmark = pytest.mark.slow


class FullDisk:
    def save_pretrained(self, folder):
        raise OSError("No space left on device")


def ship_in_each_way(kind):
    def run(model, *plugins, name="llama"):
        parallel = FSDP(lambda module: hasattr(module, "mlp")) if kind == "fsdp" else kind
        val = [val_batch(name)] * 2
        return train(model, parallel, *plugins, name=name, val=val)

    def loaded_loss(name="llama"):
        return loss_of(hf.AutoModelForCausalLM.from_pretrained(FOLDER), val_batch(name))

    def adapted():
        config = peft.LoraConfig(target_modules="all-linear", lora_alpha=64)
        return peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained("../base"), config)

    state = run(build("gpt2"), EMA(0.5), SavePretrained(), name="gpt2")
    assert loaded_loss("gpt2") == pytest.approx(state.history[-1]["val/loss"], rel=1e-6)
    assert hf.AutoConfig.from_pretrained(FOLDER).architectures == ["GPT2LMHeadModel"]

    state = run(build("mixtral"), EMA(0.5), SavePretrained(), name="mixtral")
    load_weights(state.model, FOLDER)  # Its names are converted.
    assert loss_of(state.model, val_batch()) == pytest.approx(loaded_loss(), rel=1e-6)

    state = run(adapted(), EMA(0.5), SavePretrained())
    assert loaded_loss() == pytest.approx(state.history[-1]["val/loss"], rel=1e-6)
    load_weights(state.model, FOLDER)
    assert loss_of(state.model, val_batch()) == pytest.approx(loaded_loss(), rel=1e-6)

    checkpoint = Checkpoint(
        monitor="val/score", mode="max", sharded=kind == "fsdp", trainable_only=True
    )
    state = run(adapted(), checkpoint, plugin := SavePretrained(merge=True))
    assert loaded_loss() == best_loss(state)
    assert plugin.path == FOLDER.absolute()

    with pytest.raises(HookfitError if rank() else OSError, match="No space"):
        run(build(), SavePretrained(FullDisk()))


def under_ddp_and_fsdp():
    for folder in (Path("ddp").absolute(), Path("fsdp").absolute()):
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        ship_in_each_way(folder.name)


def test_every_process_can_load_the_folder_when_fit_returns():
    pretrained()
    launch(2, under_ddp_and_fsdp)  # In one launch, because importing Transformers is slow.
