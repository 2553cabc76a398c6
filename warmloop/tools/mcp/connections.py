"""Every server has a task of its own, so that one which is dead, slow or noisy holds up no other."""

from collections.abc import Collection, Mapping

import anyio
from anyio.abc import TaskStatus

from warmloop.policies.permissions import Permissions
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp.question import Elicit
from warmloop.tools.mcp.server import McpServer
from warmloop.tools.mcp.upstream import Upstream

LISTING_WAIT_SECONDS = 10.0
"""How long requests and searches wait for a server, in all. Long enough for a cold `npx`."""
_NO_RULES = Permissions()


class Connections:
    """Keeps the tools of a catalog's MCP servers in that catalog, and callable, while `serve` runs.

    A server that is denied as a whole is never started. Without `trust_cache`, every other is asked for its tools.
    """

    def __init__(
        self,
        catalog: Catalog,
        permissions: Permissions = _NO_RULES,
        *,
        trust_cache: bool = True,
        elicit: Elicit | None = None,
    ) -> None:
        self._trust_cache = trust_cache
        failures: dict[str, str] = {}
        self.failures: Mapping[str, str] = failures
        """For each server that is down now, one line that names it and says why."""
        denied = permissions.denies_server
        servers = [server for server in catalog.servers if isinstance(server, McpServer)]
        self._upstreams = [Upstream(each, catalog, failures, elicit) for each in servers if not denied(each.name)]

    @property
    def down(self) -> dict[str, str]:
        """`failures` for the model. A remote server's may hold a remedy, but a program's stderr is left out."""
        remote = {each.server.name for each in self._upstreams if each.server.url}
        return {name: line if name in remote else "" for name, line in self.failures.items()}

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Load the cached tool lists, report started, and keep the servers until cancelled."""
        async with anyio.create_task_group() as tasks:
            for upstream in self._upstreams:
                await tasks.start(upstream.run, self._trust_cache)
            task_status.started()
            await anyio.sleep_forever()

    async def ready(self, *, everything: bool = False) -> None:
        """Wait, to a deadline, for the tools of the `always_load` servers, or of all."""
        await _listed([each for each in self._upstreams if everything or each.server.always_load], everything)

    async def settled(self) -> None:
        """Wait briefly for the servers that have no tool list yet, or one past its time to live."""
        await _listed(self._upstreams, to_the_end=False)

    async def settled_for(self, tool_ids: Collection[str]) -> None:
        """As `settled`, but only for the servers that these tools may belong to."""
        heads = ((each, f"mcp__{each.server.name}__") for each in self._upstreams)
        owners = [each for each, head in heads if any(tool.startswith(head) for tool in tool_ids)]
        await _listed(owners, to_the_end=False)


async def _listed(upstreams: list[Upstream], to_the_end: bool) -> None:
    if waited_for := [upstream for upstream in upstreams if not upstream.is_listed or upstream.is_stale]:
        async with anyio.create_task_group() as tasks:
            for upstream in waited_for:
                if upstream.is_listed:
                    tasks.start_soon(upstream.refresh)
                else:
                    # A server's own timeout then comes first, and leaves the cause in `failures`.
                    longer = upstream.server.connect_timeout if to_the_end else 0
                    tasks.start_soon(upstream.listed, LISTING_WAIT_SECONDS + longer)
