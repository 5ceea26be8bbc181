"""What DDP and FSDP have in common: the processes, the data, and whatever is replicated."""

import contextlib
import numbers
from collections.abc import Generator, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import State, UsageError, World, hookimpl
from hookfit_distributed import randomness
from hookfit_distributed.checksum import checksum
from hookfit_distributed.gradients import Gradients
from hookfit_distributed.group import Membership, is_one_of_several
from hookfit_distributed.replicas import Replicas, is_sharded
from hookfit_distributed.sharding import share_of

Shard = bool | Mapping[str, bool] | None
_SPLITS = ("train", "val", "predict")


class Session:
    """One call of `fit`, `evaluate` or `predict` among several processes."""

    def __init__(self, timeout: timedelta) -> None:
        self.members = Membership(timeout)
        self.replicas = Replicas(self.members)
        self.gradients: Gradients | None = None
        self.alike: dict[str, Any] = {}  # The generators that all processes had in one state.
        self.succeeded = False

    def part_generators(self, device: torch.device) -> None:
        generators = randomness.global_generators(device)
        mine = {name: checksum(each) for name, each in randomness.read(generators).items()}
        marks = self.members.gather(mine)
        self.alike = {
            name: each
            for name, each in generators.items()
            if all(other.get(name) == mine[name] for other in marks)
        }
        if rank := self.members.rank:  # Rank 0 keeps the stream of a lone process.
            randomness.reseed(int(torch.randint(2**62, (), device="cpu")), rank)

    def close(self) -> None:
        self.replicas.close()
        if self.gradients is not None:
            self.gradients.close()
            if self.succeeded:
                # The script goes on with generators as alike as it had them, and only once rank 0
                # has written its files. A process that a signal has ended will not answer.
                with contextlib.suppress(RuntimeError):
                    states = self.members.gather(randomness.read(self.alike))[0]
                    randomness.write(self.alike, states)
        self.members.leave(failed=not self.succeeded)


class Parallel:
    """The hooks that both plugins have. In a lone process they do nothing."""

    bucket_mb: float | None = None

    def __init__(self, shard: Shard, timeout_s: float) -> None:
        by_split = shard if isinstance(shard, Mapping) else dict.fromkeys(_SPLITS, shard)
        if not all(k in _SPLITS and isinstance(v, bool | None) for k, v in by_split.items()):
            raise UsageError(
                f"shard={shard!r} is not allowed. Pass True, False, None to find out, or a mapping "
                f"from any of {_SPLITS} to those, as in {{'train': False}}."
            )
        self.shard, self.timeout_s = dict(by_split), positive("timeout_s", timeout_s)
        # By world, as a hook may call evaluate() with the plugins of the fit around it.
        self._sessions: dict[int, Session] = {}

    def _session(self, state: State) -> Session | None:
        return self._sessions.get(id(state.world))

    def _prepare(self, state: State, model: nn.Module, session: Session) -> None:
        raise NotImplementedError

    @hookimpl
    def get_world(self) -> World:
        if not is_one_of_several():
            return World()
        session = Session(timedelta(seconds=self.timeout_s))
        world = session.members.world(close=lambda: self._sessions.pop(key).close())
        key: int = id(world)
        self._sessions[key] = session
        return world

    # First, so that other plugins copy equal weights, and a model is sharded before it is moved.
    @hookimpl(tryfirst=True)
    def transform_model(self, state: State) -> None:
        if session := self._session(state):
            if state.device.type != "cpu" and state.device.index is not None:
                torch.accelerator.set_device_index(state.device.index)
            if empty := [name for name, p in state.model.named_parameters() if p.is_meta]:
                raise UsageError(
                    f"The parameter {empty[0]!r} is on the meta device and has no values. Build "
                    "the model on the CPU; or apply fully_shard and to_empty, and then fill it."
                )
            first = next(state.model.parameters(), None)
            if first is not None and not first.is_cpu and first.device != state.device:
                state.model.to(state.device)  # After .cuda(), every process has it on device 0.
            self._prepare(state, state.model, session)

    @hookimpl(tryfirst=True)
    def transform_data(self, state: State, data: Iterable[Any]) -> Iterable[Any] | None:
        return share_of(state, data, self.shard.get(state.split)) if self._session(state) else None

    @hookimpl(tryfirst=True)
    def on_fit_setup(self, state: State) -> None:
        if session := self._session(state):
            modules = nn.ModuleList(state.modules.values())
            session.replicas.add(modules, "a plugin's module")
            owned = {id(p) for root in (state.model, modules) for p in root.parameters()}
            loose = {
                f"parameter {index}": p
                for index, p in enumerate(state.parameters())
                if id(p) not in owned and not is_sharded(p)
            }
            session.replicas.add_tensors(loose, "the optimizer")
            session.gradients = Gradients(state, session.members, self.bucket_mb)
            session.part_generators(state.device)

    @hookimpl(wrapper=True, tryfirst=True)
    def run_backward(self, state: State, loss: Tensor) -> Generator[None, Any, Any]:
        session = self._session(state)
        if session is None or session.gradients is None:
            return (yield)
        session.replicas.copy_new()
        session.gradients.before_backward(loss, last=not state.accumulating)
        result = yield
        if not state.accumulating:
            session.gradients.after_last_backward()
        return result

    @hookimpl(tryfirst=True)
    def on_step_end(self, state: State) -> None:
        if session := self._session(state):
            session.replicas.copy_buffers()

    @hookimpl(wrapper=True, tryfirst=True)
    def run_validation(self, state: State) -> Generator[None, Any, Any]:
        result = yield
        if (session := self._session(state)) and not state.optimizers:
            session.succeeded = True
        return result

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        if session := self._session(state):
            session.succeeded = error is None


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 1e9:
        raise UsageError(f"{name}={value!r} is not allowed. Pass a number above 0.")
    return float(value)
