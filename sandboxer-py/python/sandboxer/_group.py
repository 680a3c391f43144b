"""The services of a compose file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from . import _native
from ._async_sandbox import AsyncSandbox
from ._handle import Handle, to_json, warn
from ._opening import Opening, opening_classmethod
from ._sandbox import Sandbox
from ._twins import Awaiting, Blocking, awaited
from ._types import Duration, Text
from .records import GroupStatus, Identity

_S = TypeVar("_S", bound=Handle)


class _Services(Mapping[str, _S]):
    """What `Group` and `AsyncGroup` share: the sandboxes by name, in the order of the file."""

    _sandbox_class: ClassVar[Any]

    def __init__(
        self, native: _native.Group, state_dir: Path, identity: Identity | None, *, created: bool
    ) -> None:
        self._inner = native
        self._creator = os.getpid() if created else None
        self._services: dict[str, _S] = {
            name: self._sandbox_class._wrap(sandbox, state_dir, identity, created=False)
            for name, sandbox in native.services()
        }

    @property
    def id(self) -> str:
        """The group's id, with which any process can attach to it."""
        return self._inner.id

    @property
    def _is_ours_to_take_down(self) -> bool:
        # A forked child leaves its parent's `with` block too.
        return self._creator == os.getpid()

    def __getitem__(self, service: str) -> _S:
        return self._services[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self._services)

    def __len__(self) -> int:
        return len(self._services)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {list(self)}>"


class Group(_Services[Sandbox], Blocking):
    """The services of a compose file, from `up` or `attach`: a mapping of names to sandboxes.

    They share one identity and one expiry, and find each other by name.
    """

    _sandbox_class = Sandbox

    @classmethod
    def up(
        cls,
        files: Text | Iterable[Text] = (),
        profile: Text | None = None,
        *,
        name: str | None = None,
        project_dir: Text | None = None,
        env: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        overrides: Mapping[str, Any] | None = None,
        identity: Identity | None = None,
        detach: bool = False,
        state_dir: Text | None = None,
    ) -> Group:
        """Brings up a group, whole or not at all. Leaving a `with` block on it takes it down.

        It returns once each service runs, and is healthy if it has a check.

        Args:
            files: A compose file or its folder, or several that are merged as Compose merges them.
            profile: That of every service. It says what they reach beyond the group.
            name: What `attach` takes in place of its id. Each sandbox is then `NAME-SERVICE`.
            project_dir: The folder that the files' paths start at, and cannot leave. The default is
                that of the first file.
            env: Values for the files' variables, over those in `.env`. They get none from this
                process.
            ttl: Overrides the profile's time to live.
            overrides: Any keys of the profile.
            identity: What every service is bound to.
            detach: Lets the group outlive this process, until its expiry.
            state_dir: In place of `SANDBOXER_STATE_DIR` or `$XDG_STATE_HOME/sandboxer`.

        Raises:
            SetupFailedError: A service has exited, or is unhealthy.
            UnsupportedError: The file has a key that a group cannot honour.

        Warns:
            SandboxerWarning: For each of the status's `warnings`.
        """
        broker = _native.Broker(state_dir)
        call = broker.up(
            [files] if isinstance(files, (str, bytes, os.PathLike)) else list(files),
            project_dir,
            profile,
            to_json(overrides),
            identity,
            name=name,
            env=env,
            ttl=ttl,
            detach=detach,
        )
        return cls._adopt(call, broker.state_dir, identity)

    @classmethod
    def attach(
        cls, group_id: str, *, identity: Identity | None = None, state_dir: Text | None = None
    ) -> Group:
        """A handle on an existing group, by its id or by its name in the identity's project.

        Leaving a `with` block on it only lets go.
        """
        broker = _native.Broker(state_dir)
        native = broker.attach_group(group_id, identity)
        return cls(native, broker.state_dir, identity, created=False)

    def status(self) -> GroupStatus:
        """The group's status, as of now."""
        return self._wait(self._inner.status())

    def down(self) -> None:
        """Destroys every service, and the group's volumes. It can be repeated."""
        return self._wait(self._inner.down())

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours_to_take_down:
            self.down()

    @classmethod
    def _adopt(
        cls, call: _native.Call[_native.Group], state_dir: Path, identity: Identity | None
    ) -> Group:
        native = cls._wait(call)
        try:
            warn(native.warnings)
        except BaseException:
            cls._wait(native.down())
            raise
        return cls(native, state_dir, identity, created=True)


def _own_class() -> type[AsyncGroup]:
    return AsyncGroup


class AsyncGroup(_Services[AsyncSandbox], Awaiting):
    """`Group`, with every method awaited. Await `up` and `attach`, or use them in `async with`."""

    _sandbox_class = AsyncSandbox

    up = opening_classmethod(Group.up, _own_class)
    status = awaited(Group.status)
    down = awaited(Group.down)

    @classmethod
    def attach(
        cls, group_id: str, *, identity: Identity | None = None, state_dir: Text | None = None
    ) -> Opening[AsyncGroup]:
        """See `Group.attach`."""

        async def attach() -> AsyncGroup:
            broker = _native.Broker(state_dir)
            native = broker.attach_group(group_id, identity)
            return cls(native, broker.state_dir, identity, created=False)

        return Opening(attach())

    async def __aenter__(self) -> AsyncGroup:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_ours_to_take_down:
            await self.down()

    @classmethod
    async def _adopt(
        cls, call: _native.Call[_native.Group], state_dir: Path, identity: Identity | None
    ) -> AsyncGroup:
        native = await cls._wait(call)
        try:
            warn(native.warnings)
        except BaseException:
            await cls._wait(native.down())
            raise
        return cls(native, state_dir, identity, created=True)
