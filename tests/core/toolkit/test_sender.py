import random
import threading

from hookfit.toolkit import Sender, safe_key
from trackers import wait_until


def test_items_arrive_once_and_in_order_through_an_outage():
    arrived, is_up, before = [], threading.Event(), random.getstate()

    def send(items):
        if arrived and not is_up.is_set():
            raise OSError("down")
        arrived.extend(items[:3])
        return len(items[:3])

    sender = Sender(send)
    sender.put(*range(10))
    wait_until(lambda: sender.trouble == "down")
    sender.put(10)
    assert sender.waiting == 8
    is_up.set()
    assert sender.close(60) == [] and arrived == list(range(11))
    assert sender.trouble is None and random.getstate() == before


def test_a_call_that_hangs_is_trouble_and_holds_up_neither_put_nor_close():
    calls, answer = [], threading.Event()

    def send(items):
        calls.append(items)
        answer.wait()
        return 1

    sender = Sender(send, slow_seconds=0.01)
    sender.put("a", "b")
    wait_until(lambda: sender.trouble)
    assert "no answer" in sender.trouble
    sender.put("c")
    assert sender.close(0.01) == ["a", "b", "c"]
    answer.set()
    wait_until(lambda: "hookfit-sender" not in [each.name for each in threading.enumerate()])
    assert calls == [["a", "b"]]  # What was reported as unsent is not begun later.


def test_close_does_not_wait_out_the_interval():
    arrived = []
    sender = Sender(lambda items: arrived.extend(items) or len(items), every_seconds=1e6)
    sender.put(1)
    wait_until(lambda: arrived)
    sender.put(2)
    assert sender.close(60) == [] and arrived == [1, 2]


def test_safe_keys_stay_apart():
    keys = ["a_b", "a@b", "a#b", "", "x" * 30, "x" * 31, "größe"]
    safe = [safe_key(key, r"\W", longest=20) for key in keys]
    assert len(set(safe)) == len(keys) and all(0 < len(key) <= 20 for key in safe)
    assert (safe[0], safe[-1]) == ("a_b", "größe")
