"""A padded vocabulary, the student with its adapter off, and stored logits."""

import contextlib
import copy
import functools
import hashlib
import json
import math
import shutil
import zlib

import pytest
import torch
import torch.nn.functional as F
from plugins.distill.test_language_models import TEXTS, bert, gpt2, pad, t5
from safetensors.torch import load_file
from torch import nn

from hookfit import ResumeWarning, UsageError, fit, snapshot
from hookfit_distill import AdapterOff, Distill, StoredLogits, chunks, write_logits
from reference import StopAt, assert_same_weights, make_batches, make_model, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)
write = functools.partial(write_logits, progress=False)
BATCHES = make_batches(4, 3, 5)


def soft(state):
    return state.history[0]["train/soft_loss"]


@pytest.mark.parametrize("sizes", [(23, 32), (32, 23), (25, 32)])
def test_classes_leaves_out_the_padding_of_either_vocabulary(sizes):
    student, teacher = gpt2(8, 0, sizes[0]), gpt2(8, 1, sizes[1])
    rows = [
        torch.cat([each(text[None, :-1]).logits[0, :, :23] / 2 for text in TEXTS]).log_softmax(1)
        for each in (student, teacher)
    ]
    expected = 4 * F.kl_div(*rows, log_target=True, reduction="batchmean").item()
    hard = student(**pad(TEXTS)).loss.item()
    state = run(student, [pad(TEXTS)], plugins=[Distill(teacher, classes=23)])
    assert soft(state) == pytest.approx(expected)
    assert state.history[0]["train/hard_loss"] == pytest.approx(hard)


def test_classes_that_a_model_lacks():
    with pytest.raises(UsageError, match=r"The teacher predicts .* fewer than classes=30"):
        run(gpt2(8, 0, 32), [pad(TEXTS)], plugins=[Distill(gpt2(8), classes=30)])
    with pytest.raises(UsageError, match=r"classes=len\(tokenizer\)"):
        run(gpt2(8, 0, 32), [pad(TEXTS)], plugins=[Distill(gpt2(8))])


def lora(native=False, **options):
    peft = pytest.importorskip("peft")
    options |= {"init_lora_weights": False, "lora_dropout": 0.2, "fan_in_fan_out": True}
    model, config = gpt2(8), peft.LoraConfig(r=2, target_modules=["c_attn"], **options)
    if native:
        model.add_adapter(config)
        return model
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_the_student_with_its_adapter_off_teaches_as_the_base_model_does(native, options):
    def train(teacher):
        student = lora(native, modules_to_save=["ln_f"])
        frozen = next(each for name, each in student.named_parameters() if "lora_A" in name)
        frozen.requires_grad_(False)
        state = run(student, [pad(TEXTS)], epochs=3, plugins=[Distill(teacher, **options)])
        assert not frozen.requires_grad
        return state

    state = train(AdapterOff())
    assert soft(state) > 0
    assert_same_weights(state.model, train(gpt2(8)).model)


def test_a_resume_keeps_the_cache_of_a_teacher_with_its_adapter_off(recwarn):
    def train(student, **options):
        return run(student, [pad(TEXTS)], plugins=[Distill(AdapterOff(), cache=True)], **options)

    stopped = train(lora())
    train(stopped.model, epochs=2, resume=snapshot(stopped))
    assert not [each for each in recwarn if each.category is ResumeWarning]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.on = make_model().requires_grad_(False), nn.Linear(6, 3), True

    def forward(self, x):
        return self.base(x) + self.adapter(x) if self.on else self.base(x)

    @contextlib.contextmanager
    def off(self):
        self.on = False
        yield
        self.on = True


def test_an_adapter_of_ones_own_beside_another_teacher():
    def train(first):
        distill = Distill([first, make_model(1)])
        return run(Adapted(), BATCHES, plugins=[distill]).model

    assert_same_weights(train(AdapterOff(Adapted.off)), train(make_model()))


def test_a_student_without_an_adapter_or_with_a_trained_base():
    with pytest.raises(UsageError, match="found no adapter in the GPT2LMHeadModel"):
        run(gpt2(8), [pad(TEXTS)], plugins=[Distill(AdapterOff())])
    student = lora()
    student.transformer.ln_f.requires_grad_(True)
    with pytest.raises(UsageError, match=r"ln_f\.weight' is trained but is not part of the"):
        run(student, [pad(TEXTS)], plugins=[Distill(AdapterOff())])
    with pytest.raises(UsageError, match="AdapterOff got a Sequential"):
        AdapterOff(make_model())


@pytest.mark.parametrize(
    ("make", "labels", "classes", "divergence"),
    [
        (gpt2, "same", 23, "kl"),
        (gpt2, "same", 23, "jsd"),
        (t5, "same", 23, "reverse_kl"),
        (t5, "other", 23, "kl"),
        (bert, "class", 2, "kl"),
    ],
)
def test_with_every_class_stored_logits_are_the_live_teacher(make, labels, classes, divergence):
    teacher = make(8, seed=1)
    stored = write(teacher, [pad(TEXTS, 3, labels)], "logits", classes, file_bytes=1)
    data = [pad(TEXTS[2:], 0, labels), pad(TEXTS[1::-1], 1, labels)]  # Other batches and padding.
    live, found = (
        run(make(8), data, epochs=2, plugins=[Distill(each, 3.0, divergence=divergence)])
        for each in (teacher, stored)
    )
    assert soft(found) == pytest.approx(soft(live), rel=1e-5)
    assert_same_weights(found.model, live.model, atol=1e-5)


def test_classes_in_dimension_1_on_a_device(device):
    torch.manual_seed(0)
    teacher, student = nn.Conv2d(2, 5, 1), nn.Conv2d(2, 4, 1)
    data = torch.randn(6, 2, 3, 3), torch.randint(4, (6, 3, 3))
    stored = write(teacher, data, "logits", 4, classes=4, batch_size=4, device=device)
    live, found = (
        run(copy.deepcopy(student), data, batch_size=6, plugins=[each], device=device)
        for each in (Distill(teacher, classes=4), Distill(stored))
    )
    assert soft(found) == pytest.approx(soft(live), rel=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 1e-3)])
@pytest.mark.parametrize("chunk", [2**20, 50])
def test_the_other_classes_count_as_one(dtype, tolerance, chunk, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", chunk)
    student, teacher = gpt2(8), gpt2(8, seed=1)
    q, p = (
        torch.cat([each(text[None, :-1]).logits[0] / 2 for text in TEXTS]).softmax(1)
        for each in (student, teacher)
    )
    p, indices = p.detach().topk(4)
    p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q.gather(1, indices)))
    loss = 4 * (p * (p / q).log()).sum(1).mean()
    loss.backward()
    sgd(student).step()

    write(teacher, [pad(TEXTS)], "logits", 4, dtype=dtype)
    state = run(gpt2(8), [pad(TEXTS)], plugins=[Distill(StoredLogits("logits"), alpha=1)])
    assert soft(state) == pytest.approx(loss.item(), abs=tolerance)
    assert_same_weights(state.model, student, atol=tolerance)


def test_the_files_are_as_the_manual_says(tmp_path):
    teacher = gpt2(8)
    stored = write(teacher, [pad(TEXTS), pad(TEXTS[:1])], "logits", 4)
    assert (stored.samples, stored.positions) == (3, 15)
    manifest = json.loads((tmp_path / "logits/manifest.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("hookfit-logits", 2)
    saved = load_file("logits/00000.safetensors")
    raw = {name: each.numpy() for name, each in saved.items()}
    assert saved["offsets"].tolist() == [0, 2, 10, 15]
    index = b"".join(raw[name].tobytes() for name in ("keys", "offsets", "checksums"))
    assert manifest["files"] == {"00000.safetensors": hashlib.sha256(index).hexdigest()}
    key = hashlib.sha256(b"input_ids\0int64[8]\0" + TEXTS[1].numpy().tobytes())
    assert raw["keys"][1].tobytes() == key.digest()
    rows = raw["indices"][2:10].tobytes() + raw["logits"][2:10].tobytes()
    assert raw["checksums"][1] == zlib.crc32(rows)
    top = (teacher(TEXTS[1][None]).logits[0] / 2).softmax(1).topk(4)
    assert torch.equal(saved["indices"][2:10].long(), top.indices)
    torch.testing.assert_close((saved["logits"][2:10] / 2).softmax(1)[:, :4], top.values.float())


@pytest.fixture
def stored():
    return write(make_model(1), BATCHES, "logits", 2, file_bytes=100)


def test_a_resume_is_exact_and_tells_of_other_logits(stored):
    def train(teacher, *more, **options):
        return run(make_model(), BATCHES, epochs=2, plugins=[Distill(teacher), *more], **options)

    saved = snapshot(train(stored, StopAt(2)))
    assert_same_weights(train(copy.deepcopy(stored), resume=saved).model, train(stored).model)
    with pytest.warns(ResumeWarning, match="other stored logits"):
        train(write(make_model(2), BATCHES, "other", 2), resume=saved)


def test_logits_for_other_data_stop_the_run_before_its_update(stored):
    model, (x, y) = make_model(), BATCHES[0]
    x = torch.cat([x[:3], x[3:] + 1e-3])
    with pytest.raises(UsageError, match=r"no logits for 1 of this batch's 4 .* other data"):
        run(model, [(x, y)], plugins=[Distill(stored)])
    assert_same_weights(model, make_model())
    with pytest.raises(UsageError, match="logits of 3 classes, and the student predicts 5"):
        run(nn.Linear(6, 5), BATCHES, plugins=[Distill(stored)])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 4}, {"classes": 2}, {"cache": True}, {"features": {"0": "0"}}, {"loss": max}],
)
def test_arguments_that_stored_logits_cannot_serve(stored, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        Distill(stored, **options)


def flip_a_logit(file):
    content = bytearray(file.read_bytes())
    content[content.index(load_file(file)["logits"].numpy().tobytes()) + 5] ^= 1
    file.write_bytes(content)


def from_another_teacher(file):
    write(make_model(2), BATCHES, "other", 2, file_bytes=100)
    shutil.copy(f"other/{file.name}", file)


def newer(file):
    manifest = file.with_name("manifest.json")
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "00001.safetensors cannot be read"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4]), "00001.safetensors cannot be read"),
        (lambda file: file.with_name("manifest.json").unlink(), "has no manifest.json"),
        (flip_a_logit, "do not match their checksum"),
        (from_another_teacher, "00001.safetensors is not the file"),
        (newer, "format version 3"),
    ],
)
def test_damaged_files_are_refused(stored, damage, message):
    damage(stored.path / "00001.safetensors")
    with pytest.raises(UsageError, match=message):
        run(make_model(), BATCHES, plugins=[Distill(StoredLogits("logits"))])


def test_a_write_replaces_nothing_and_a_failed_one_leaves_nothing(stored, tmp_path):
    with pytest.raises(UsageError, match="logits exists"):
        write(make_model(), BATCHES, "logits", 2)
    assert StoredLogits("logits").digest == stored.digest
    broken = [*BATCHES, (torch.full((1, 6), math.nan), torch.zeros(1))]
    with pytest.raises(UsageError, match="sample 13 hold NaN"):
        write(make_model(), broken, "second", 2, file_bytes=1)
    with pytest.raises(UsageError, match="k=32, and the teacher's logits have 3 classes"):
        write(make_model(), BATCHES, "second")
    with pytest.raises(UsageError, match="data"):
        write(make_model(), [], "second")
    assert [each.name for each in tmp_path.iterdir()] == ["logits"]
