"""Faults of a Redis server and of a cluster's node, while threads and a forked process use it."""

import time
from concurrent.futures import ThreadPoolExecutor

from cache_core.stores import open_store
from tests.stress.workload import BUDGET, KIND, check_working, finish, open_cache, start, value_of, work
from tests.support import servers


def _interrupted(trial, nodes, halt, revive):
    cache = open_cache(nodes[0].url, write_behind=True)

    def is_in_use():
        cache.put_many({key: value_of(key) for key in "0123456789"})
        cache.flush()
        return len(cache.get_many("0123456789")) == 10

    for _ in range(trial.size(8, 1)):
        node, errors = trial.chance.choice(nodes), cache.stats.errors
        child = start(work, cache, trial.seed(), 0.5)
        with ThreadPoolExecutor(3) as pool:
            workers = [pool.submit(work, cache, trial.seed(), 0.5) for _ in range(3)]
            time.sleep(trial.chance.uniform(0.05, 0.3))
            halt(node)
            for worker in workers:
                worker.result(30)  # They end although the server is still down.
        finish(child)
        assert cache.stats.errors > errors
        revive(node)
        servers.wait_until(is_in_use)
    check_working(cache)
    open_store(nodes[0].url).prune(KIND)
    held = sum(node.client.strlen(key) for node in nodes for key in node.client.keys("yoloe-cache:1:value:*"))
    assert 0 < held == cache.stats.tiers["redis"].bytes <= BUDGET


def killed_server(trial):
    with servers.server() as server:
        _interrupted(trial, [server], servers.Server.kill, servers.Server.start)


def stalled_server(trial):
    with servers.server() as server:
        _interrupted(trial, [server], servers.Server.stall, servers.Server.resume)


def killed_node(trial):
    with servers.cluster() as nodes:
        _interrupted(trial, nodes, servers.Server.kill, servers.Server.start)


def stalled_node(trial):
    with servers.cluster() as nodes:
        _interrupted(trial, nodes, servers.Server.stall, servers.Server.resume)


FAULTS = [killed_server, stalled_server, killed_node, stalled_node]


def run(fault, trial):
    fault(trial)
