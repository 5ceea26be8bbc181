"""`LazyLogits` in two real processes, which run this file."""

import os
import subprocess
import sys

import pytest
import torch
from plugins.speed.lazy_logits.parts import Words, by_hand, lazy, make_text, train

from hookfit import UsageError, snapshot
from reference import ROOT, StopAt, joined

pytestmark = pytest.mark.slow


def make_data():
    data = make_text(8)
    data[1][1].fill_(-100)  # In one step, one process scores nothing.
    return data


def work():
    def run(*plugins, **options):
        return train(Words(tied=True), make_data(), *plugins, val=make_text(3), **options)

    whole = run("ddp", plugin := lazy())
    resumed = run("ddp", lazy(), resume=snapshot(run("ddp", lazy(), StopAt(2))))
    with pytest.raises(UsageError, match="sharded"):
        run(lazy(), "fsdp")
    return (
        whole.model.state_dict(),
        resumed.model.state_dict(),
        plugin.work.done / plugin.work.plain,
    )


def test_ddp_gives_the_joined_step_and_fsdp_is_refused(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, r], cwd=tmp_path, env=env) for r in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    data = make_data()
    expected = by_hand(Words(tied=True), [joined(data[i : i + 2]) for i in range(0, 8, 2)])
    for rank in "01":
        whole, resumed, share_of_work = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(whole, expected.state_dict(), rtol=0, atol=1e-6)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        assert share_of_work < 0.7


if __name__ == "__main__":
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    torch.save(work(), f"{sys.argv[1]}.pt")
    torch.distributed.destroy_process_group()
