import sys

import pytest

from hookfit import PluginError, fit, installed_plugins, plugin
from reference import make_batches, make_model, run_python

STOPPER = """
from hookfit import hookimpl

class Stopper:
    def __init__(self, reason="default"):
        self.reason = reason

    @hookimpl
    def get_stop_reason(self):
        return self.reason

@hookimpl
def get_stop_reason():
    return "lone"
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as an installer does, in a folder on the path."""
    modules = []

    def install(distribution, source, **targets):
        module = distribution.replace("-", "_")
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2")
        points = [f"{name} = {module}{target}" for name, target in targets.items()]
        (info / "entry_points.txt").write_text("\n".join(["[hookfit]", *points]))
        monkeypatch.syspath_prepend(tmp_path)
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def reason(*plugins):
    return fit(make_model(), make_batches(4), plugins=plugins, progress=False).stop_reason


def test_a_plugin_is_listed_without_import_and_active_only_on_request(install):
    install("acme-stop", STOPPER, stopper=":Stopper", lone=":get_stop_reason", whole="")
    assert ("stopper", "acme-stop", "1.2", "acme_stop:Stopper") in installed_plugins()
    assert reason() == "epochs"
    assert "acme_stop" not in sys.modules
    assert [reason(name) for name in ("stopper", "lone", "whole")] == ["default", "lone", "lone"]
    assert reason(plugin("stopper", reason="configured")) == "configured"


def test_wrong_options_are_named(install):
    install("acme-stop", STOPPER, stopper=":Stopper", lone=":get_stop_reason")
    with pytest.raises(PluginError, match=r"'stopper' .* 'raeson'.* its options: reason"):
        plugin("stopper", raeson="x")
    with pytest.raises(PluginError, match="takes no options"):
        plugin("lone", reason="x")


def test_a_broken_plugin_is_harmless_until_requested(install):
    install("acme-broken", "import something_absent", broken=":Broken")
    assert reason() == "epochs"
    with pytest.raises(PluginError, match=r"acme-broken failed on import.*something_absent"):
        reason("broken")


def test_two_distributions_with_one_name(install):
    install("acme-one", STOPPER, stopper=":Stopper")
    install("acme-two", STOPPER, stopper=":Stopper")
    with pytest.raises(PluginError, match=r"acme-one .* and acme-two .* pass an instance"):
        reason("stopper")


def test_an_unknown_name_lists_what_is_installed(install):
    install("acme-stop", STOPPER, stopper=":Stopper")
    with pytest.raises(PluginError, match=r"mean 'stopper'\? Installed: .*stopper.* pip install"):
        reason("stoper")


@pytest.mark.slow
def test_a_default_fit_imports_no_plugin():
    code = """
        import sys, torch, hookfit
        hookfit.fit(torch.nn.Linear(2, 2), [(torch.ones(1, 2), torch.tensor([0]))])
        print([name for name in sys.modules if name.startswith(("hookfit_", "tensorboard"))])
    """
    assert run_python(code).stdout == "[]\n"
