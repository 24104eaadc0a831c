"""A second process with an empty hot tier, served by a Redis server on loopback."""

import json
import os
import sys
from functools import partial

from benchmarks.class_embeddings import coco, load, prepare
from benchmarks.measure import Figures, duration, medians, process, report, timed, workplace
from cache_core import BytesCodec, Cache, Namespace
from tests.support import servers


def embeddings() -> Figures:
    """Counts the requests sent during `set_classes`, and those of them that ask for vectors."""
    import threading

    from redis.connection import Connection

    model, sent, send = load("ours"), [], Connection.send_packed_command

    def counting(connection, command, *arguments, **options):
        if threading.current_thread() is threading.main_thread():  # Uses are reported later, by another.
            sent.append(b"".join(command))
        send(connection, command, *arguments, **options)

    Connection.send_packed_command = counting
    seconds = timed(lambda: model.set_classes(coco()))["seconds"]
    trips, for_vectors = len(sent), sum(b":value:embeddings:" in request for request in sent)
    assert model.cache.stats.tiers["redis"].hits == 80
    return {"call": seconds, "trips": float(trips), "for vectors": float(for_vectors)}


def outage(server: servers.Server) -> None:
    cache = Cache(Namespace("things"), BytesCodec(), server.url)
    server.stall()
    first = timed(partial(cache.get, "a"))["seconds"]
    later = medians({"": partial(timed, partial(cache.get, "a"))}, 101)[""]["seconds"]
    server.resume()
    cache.flush()
    print(
        f"With the server stalled, the first miss takes {duration(first)}, and later ones {duration(later)}."
    )


def main(server: servers.Server) -> None:
    child = partial(process, "-m", "benchmarks.shared")
    process("-m", "benchmarks.class_embeddings", "write_models")
    child("prepare")
    stock = partial(process, "-m", "benchmarks.class_embeddings", "first_call", "stock")
    first = medians({"stock": stock, "ours": partial(child, "embeddings")}, 5)
    report(
        "set_classes, 80 names from Redis; the peer is stock", first["stock"]["call"], first["ours"]["call"]
    )
    print("Round trips: {for vectors:.0f} for the vectors, {trips:.0f} in all".format(**first["ours"]))
    from benchmarks.prefixes import in_new_processes  # It imports torch, which must wait for `workplace`.

    in_new_processes("Redis")
    outage(server)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps({"prepare": prepare, "embeddings": embeddings}[sys.argv[1]]()))
    else:
        with workplace(), servers.server() as redis_server:
            os.environ["PROMPT_CACHE_URL"] = redis_server.url
            main(redis_server)
