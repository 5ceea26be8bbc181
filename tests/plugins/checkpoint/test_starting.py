"""A signal to the whole process group saves the run, whichever way its workers start."""

import contextlib
import os
import signal
import subprocess

import pytest

from .test_errors import start

SCRIPT = """
    import multiprocessing, os, signal, time
    from hookfit import fit, hookimpl
    from reference import make_loader, make_model

    @hookimpl
    def on_gradients(state):
        if state.step == 4:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.5)

    if __name__ == "__main__":
        multiprocessing.set_start_method("forkserver")  # The default from Python 3.14.
        multiprocessing.set_forkserver_preload(["reference"])
        (earlier := multiprocessing.Process(target=int)).start()  # Now Python's server is running.
        earlier.join()
        data, val = (make_loader(40, num_workers=1, persistent_workers=True) for _ in range(2))
        fit(make_model(), data, val=val, val_every_steps=2, run_dir="run",
            plugins=["checkpoint", on_gradients])
"""


@pytest.mark.slow
def test_workers_of_a_fork_server_outlive_the_signal_and_not_the_run(saved_steps):
    with start(SCRIPT, stderr=subprocess.PIPE) as child:
        try:
            said = child.communicate(timeout=200)[1].decode()  # It waits for every descendant.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # `start` has made this group.
    assert (child.returncode, saved_steps()) == (-signal.SIGTERM, [4]), said
    assert "Stopped by SIGTERM at step 4." in said
