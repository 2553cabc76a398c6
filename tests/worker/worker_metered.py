"""A worker whose budget covers one run."""

from worker_agent import agent

from warmloop import WarmloopError
from warmloop.worker import Worker


async def run_options(principal):
    if (await worker.usage(principal)).cost:
        raise WarmloopError("the budget is spent")
    return {}


worker = Worker(agent, run_options=run_options)
