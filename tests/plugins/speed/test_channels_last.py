import pytest
import torch
from torch import nn

from hookfit import UsageError, evaluate, fit, hookimpl, predict, snapshot
from hookfit_speed import ChannelsLast
from reference import StopAt, assert_same_weights, hand_loop, make_loader, make_model


def make_cnn(seed=0, channels=3):
    torch.manual_seed(seed)
    layers = nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


def make_images(channels=3):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(4, 5, channels, 6, 6, generator=generator)
    return list(zip(images, torch.randint(3, (4, 5), generator=generator), strict=True))


def fused(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


def is_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


@pytest.mark.parametrize("channels", [1, 3])
def test_it_is_the_hand_loop_with_model_and_images_converted(channels):
    data = make_images(channels)
    converted = [(x.to(memory_format=torch.channels_last), y) for x, y in data]
    expected = make_cnn(0, channels).to(memory_format=torch.channels_last)
    hand_loop(expected, converted, fused, epochs=2)

    model, layouts = make_cnn(0, channels), []
    model[0].register_forward_hook(lambda module, inputs, output: layouts.append(is_last(output)))
    fit(model, data, optimizer=fused(model), epochs=2, plugins=["channels-last"])
    assert_same_weights(model, expected)
    assert layouts == [True] * 8
    assert is_last(model[3].weight)


def test_state_that_an_optimizer_already_has_follows_its_parameter():
    def run(plugins):
        model = make_cnn().double()
        data = [(x.double(), y) for x, y in make_images()]
        optimizer = fused(model)
        fit(model, data, optimizer=optimizer)
        fit(model, data, optimizer=optimizer, plugins=plugins)
        return model, optimizer

    model, optimizer = run([ChannelsLast()])
    assert is_last(optimizer.state[model[3].weight]["exp_avg"])
    assert_same_weights(model, run([])[0], atol=1e-7)


def test_inference_leaves_the_layout_that_an_unseen_optimizer_counts_on():
    model, data, plugin, seen = make_cnn(), make_images(), ChannelsLast(), []
    model[3].register_forward_hook(lambda module, *_: seen.append(is_last(module.weight)))
    evaluate(model, data, plugins=[plugin])
    predict(model, data, plugins=[plugin])
    assert seen == [True] * 8
    torch.testing.assert_close(model.state_dict(), make_cnn().state_dict(), check_stride=True)


def test_a_resume_is_exact():
    def run(*plugins, seed=0, **options):
        return fit(make_cnn(seed), make_images(), plugins=[ChannelsLast(), *plugins], **options)

    assert_same_weights(run(seed=9, resume=snapshot(run(StopAt(2)))).model, run().model)


def test_it_precedes_plugins_that_wrap_the_model():
    seen = []

    @hookimpl
    def transform_model(model):
        seen.append(is_last(model[3].weight))

    fit(make_cnn(), make_images(), plugins=[transform_model, ChannelsLast()])
    assert seen == [True]


def test_volumes_and_models_without_convolutions():
    model = nn.Sequential(nn.Conv3d(2, 3, 2), nn.Flatten())
    fit(model, [(torch.randn(2, 2, 2, 2, 2), torch.tensor([0, 1]))], plugins=[ChannelsLast()])
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last_3d)
    plain = fit(make_model(), make_loader()).model
    assert_same_weights(fit(make_model(), make_loader(), plugins=[ChannelsLast()]).model, plain)


def test_a_lazy_convolution_is_refused():
    with pytest.raises(UsageError, match=r"'0', a lazy layer.*one batch first"):
        fit(nn.Sequential(nn.LazyConv2d(3, 6)), make_images(), plugins=[ChannelsLast()])


def test_lbfgs_is_refused_and_the_model_is_left_as_it_was():
    model = make_cnn()
    optimizer = torch.optim.LBFGS(model.parameters())
    with pytest.raises(UsageError, match="LBFGS"):
        fit(model, make_images(), optimizer=optimizer, plugins=[ChannelsLast()])
    assert model[3].weight.is_contiguous()
