"""Each recipe in docs/examples against the loop that one would write by hand, and as a script."""

import copy
import csv
import re

import optuna
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import HookfitWarning, PluginError, SkipStep, fit, hookimpl
from hookfit_devkit import check_plugin
from reference import (
    ROOT,
    adam,
    assert_same_weights,
    joined,
    make_batches,
    make_loader,
    make_model,
    sgd,
)

from .recipes import EXAMPLES, recipe, run_script, seeded


def shuffled(*tensors, batch_size=64):
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=True)


def digits(count):
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images[:count] / 16, dtype=torch.float32), torch.tensor(labels[:count])


def one_epoch(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_vae():
    vae, images = recipe("vae"), digits(180)[0]
    state = vae.train(seeded(vae.VAE), images[:150], images[150:], epochs=2)

    model = seeded(vae.VAE)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for record in state.history:
        rebuild_total = kl_total = 0.0
        for (batch,) in shuffled(images[:150]):
            optimizer.zero_grad()
            logits, mean, log_variance = model(batch)
            rebuild = F.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
            kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
            (rebuild + kl).backward()
            optimizer.step()
            code = torch.distributions.Normal(mean, (log_variance / 2).exp())
            prior = torch.distributions.Normal(0.0, 1.0)
            rebuild_total += rebuild.item()
            kl_total += torch.distributions.kl_divergence(code, prior).sum().item()
        assert record["train/rebuild"] == pytest.approx(rebuild_total / 150)
        assert record["train/kl"] == pytest.approx(kl_total / 150, rel=1e-4)
        assert record["train/loss"] == pytest.approx((rebuild_total + kl_total) / 150)
    assert state.epoch == 2
    assert_same_weights(state.model, model)


def test_gan():
    gan, points = recipe("gan"), seeded(torch.randn, 384, 2)
    state = gan.train(seeded(gan.GAN), points, epochs=2)

    model = seeded(gan.GAN)
    generator, discriminator = model.generator, model.discriminator
    for_generator = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    for_discriminator = torch.optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    for _ in range(2):
        losses = []
        for (real,) in shuffled(points, batch_size=128):
            for_discriminator.zero_grad()
            fake = generator(torch.randn(128, 8)).detach()
            loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()
            loss.backward()
            for_discriminator.step()

            for_generator.zero_grad()
            generators_loss = F.softplus(-discriminator(generator(torch.randn(128, 8)))).mean()
            generators_loss.backward()
            for_generator.step()
            losses.append([loss.item(), generators_loss.item()])
    assert_same_weights(state.model, model)
    reported = [state.history[-1][key] for key in ("train/loss", "train/generator")]
    assert reported == pytest.approx(torch.tensor(losses).mean(0).tolist())


def sam_by_hand(model, batches, radius):
    optimizer = sgd(model)
    for x, y in batches:
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        scale = radius / (torch.stack([each.norm() for each in gradients]).norm() + 1e-12)
        worst = {
            name: (p + gradient * scale).detach().requires_grad_()
            for (name, p), gradient in zip(model.named_parameters(), gradients, strict=True)
        }
        F.cross_entropy(torch.func.functional_call(model, worst, x), y).backward()
        for name, p in model.named_parameters():
            p.grad = worst[name].grad
        optimizer.step()
    return model


class TestSAM:
    def test_against_a_hand_loop(self):
        batches, plugin = make_batches(4, 4, 3), recipe("sam").SAM(0.3)
        state = fit(make_model(dropout=0.2), batches, optimizer=sgd, plugins=[plugin])
        assert_same_weights(state.model, sam_by_hand(make_model(dropout=0.2), batches, 0.3))

    def test_accumulation_is_the_joined_batch(self):
        batches, plugin = make_batches(4, 1, 3, 5), recipe("sam").SAM(0.3)
        state = fit(make_model(), batches, optimizer=sgd, accumulate=2, plugins=[plugin])
        expected = sam_by_hand(make_model(), [joined(batches[:2]), joined(batches[2:])], 0.3)
        assert_same_weights(state.model, expected, atol=1e-6)

    def test_a_skip_in_the_second_pass_leaves_the_weights(self):
        calls = []

        @hookimpl
        def on_gradients():
            calls.append(1)
            if len(calls) == 2:
                raise SkipStep

        with pytest.warns(HookfitWarning, match="Nothing was trained"):
            state = fit(make_model(), make_batches(4), plugins=[recipe("sam").SAM(), on_gradients])
        assert_same_weights(state.model, make_model())

    def test_keeps_the_rules(self):
        check_plugin(recipe("sam").SAM)


def test_kfold():
    kfold, (images, labels) = recipe("kfold"), digits(150)
    labels = labels.where(torch.arange(150) % 3 > 0, labels.roll(1))  # Noise to overfit on.
    states = list(kfold.cross_validate(images, labels, folds=3, epochs=30))

    splits = StratifiedKFold(3, shuffle=True, random_state=0).split(images, labels)
    for fold, (state, (kept, held)) in enumerate(zip(states, splits, strict=True), 1):
        torch.manual_seed(fold)
        model, losses = kfold.make_model(), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        while len(losses) <= 3 or min(losses[-3:]) < min(losses[:-3]):
            one_epoch(model, optimizer, shuffled(images[kept], labels[kept]))
            optimizer.param_groups[0]["lr"] *= 0.95
            losses.append(F.cross_entropy(model(images[held]), labels[held]).item())
        assert_same_weights(state.model, model)
        with open(f"runs/kfold/{fold}/metrics.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["kind"] == "epoch"]
        assert [float(row["val/loss"]) for row in rows] == pytest.approx(losses)


def test_optuna_pruning():
    search, (images, labels) = recipe("optuna_pruning"), digits(192)
    data, val = (images[:128], labels[:128]), (images[128:], labels[128:])
    study = search.make_study()
    study.optimize(lambda trial: search.objective(trial, data, val, epochs=4), 8)

    def by_hand(trial):
        lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        width = trial.suggest_int("width", 8, 128, log=True)
        torch.manual_seed(trial.number)
        model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        for epoch in range(1, 5):
            one_epoch(model, optimizer, shuffled(*data))
            score = (model(val[0]).argmax(1) == val[1]).sum().item() / 64
            trial.report(score, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return score

    expected = search.make_study()
    expected.optimize(by_hand, 8)
    for trial, other in zip(study.trials, expected.trials, strict=True):
        assert (trial.state, trial.params, trial.value) == (other.state, other.params, other.value)
        assert trial.intermediate_values == other.intermediate_values
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert any(len(trial.intermediate_values) < 4 for trial in study.trials)


class TestCustomHook:
    def test_against_a_hand_loop(self):
        hooks, batches = recipe("custom_hook"), make_batches(8, 8)
        val = [joined([batches[0], *make_batches(8, seed=4)])]  # It improves, and then worsens.
        plugins = [kept := hooks.KeepWeights(), hooks.WatchBest()]
        fit(make_model(), batches, optimizer=adam, val=val, epochs=12, plugins=plugins)

        model, scored = make_model(), []
        optimizer = adam(model)
        for epoch in range(1, 13):
            one_epoch(model, optimizer, batches)
            loss = F.cross_entropy(model(val[0][0]), val[0][1]).item()
            scored.append((loss, epoch, copy.deepcopy(model.state_dict())))
        _, epoch, weights = min(scored)
        assert 1 < epoch == kept.epoch < 12
        torch.testing.assert_close(kept.weights, dict(weights), rtol=0, atol=0)

    def test_the_hook_needs_the_plugin_that_declares_it(self):
        with pytest.raises(PluginError, match="on_new_best"):
            fit(make_model(), make_loader(), plugins=[recipe("custom_hook").KeepWeights()])

    def test_both_keep_the_rules(self):
        hooks = recipe("custom_hook")
        check_plugin(hooks.WatchBest, observer=True)
        check_plugin(hooks.KeepWeights, observer=True, plugins=[hooks.WatchBest()])


@pytest.mark.parametrize(
    ("name", "arguments", "last_line"),
    [
        ("vae", [], r"Negative ELBO: \d+\.\d nats"),
        ("gan", [], r"Generated points: radius \d"),
        ("sam", [], r"SGD with SAM: accuracy 0\.[5-9]"),
        ("kfold", ["--folds", 2], r"Mean 0\.[5-9]"),
        ("optuna_pruning", ["--trials", 2], r"Best accuracy 0\.\d+ with"),
        ("custom_hook", [], r"The weights of epoch 1 are back"),
    ],
)
def test_script(name, arguments, last_line):
    assert re.match(last_line, run_script(name, "--epochs", 1, *arguments).splitlines()[-1])


def test_the_table_lists_every_script():
    listed = re.findall(r"^\| \[`(\w+\.py)`\]", (ROOT / "docs/examples.md").read_text(), re.M)
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))
