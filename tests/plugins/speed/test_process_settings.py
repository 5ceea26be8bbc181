from itertools import product

import pytest
import torch

from hookfit import UsageError, evaluate, finish, fit, hookimpl, init
from hookfit_speed import MatmulPrecision, Threads
from hookfit_speed.process_settings import can_keep_memory
from reference import make_batches, make_model, run_python


def settings():
    matmul = torch.backends.cuda.matmul
    return torch.get_num_threads(), torch.get_float32_matmul_precision(), matmul.fp32_precision


@pytest.mark.parametrize("run", [fit, evaluate])
def test_settings_hold_during_a_run_and_are_put_back_after_an_error(run):
    @hookimpl
    def on_batch_end():
        raise ValueError(settings())

    before = settings()
    with pytest.raises(ValueError, match=r"\(3, 'high', 'tf32'\)"):
        run(make_model(), make_batches(4), plugins=[Threads(3), MatmulPrecision(), on_batch_end])
    assert settings() == before


def test_runs_may_end_in_any_order():
    before = torch.get_num_threads()
    first, second = (init(make_model(), plugins=[Threads(count)]) for count in (3, 4))
    finish(first)
    assert torch.get_num_threads() == 4
    finish(second)
    assert torch.get_num_threads() == before


def test_bad_arguments():
    with pytest.raises(UsageError, match="count"):
        Threads(0)
    with pytest.raises(UsageError, match="Pass 'high' for TF32"):
        MatmulPrecision("tf32")


@pytest.mark.slow
@pytest.mark.skipif(not can_keep_memory(), reason="needs glibc's allocator")
def test_freed_memory_is_kept_until_the_run_ends():
    code = """
        import os, torch
        from hookfit import finish, init
        from hookfit_speed import KeepMemory

        def megabytes():
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

        state = init(torch.nn.Linear(2, 2), plugins=[KeepMemory()])
        before = megabytes()
        torch.ones(100 * 2**18)
        print(megabytes() - before)
        finish(state)
        torch.ones(100 * 2**18)
        print(megabytes() - before)
    """
    during, after = map(float, run_python(code).stdout.split())
    assert during > 90 and after < 10


@pytest.fixture
def backends():
    """Those with a precision, the general ones first. Afterwards each is as torch starts."""
    found = torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul
    found += (torch.backends.mkldnn.matmul,)
    yield found
    torch.set_float32_matmul_precision("highest")
    for backend in found:
        backend.fp32_precision = "none"


@pytest.mark.parametrize("older", ["highest", "high"])
def test_each_precision_is_left_set_or_unset_as_it_was(backends, older):
    def answers(precisions, *plugins):
        """What the settings read as, while each general one is changed in turn."""
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
        finish(init(make_model(), plugins=plugins))
        found = []
        for backend, precision in product(backends, ("ieee", "tf32", "none")):
            found.append([each.fp32_precision for each in backends])
            backend.fp32_precision = precision
        return found, torch.get_float32_matmul_precision()

    for precisions in product(("none", "ieee", "tf32"), repeat=len(backends)):
        assert answers(precisions, MatmulPrecision("medium")) == answers(precisions), precisions
