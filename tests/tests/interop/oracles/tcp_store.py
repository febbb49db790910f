"""PyTorch's side of the TCP store tests. The first argument names the function to run."""

import socket
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=30)


def own_server(**options):
    # Left to itself, PyTorch would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        **options,
    )


def client(port):
    return dist.TCPStore("127.0.0.1", int(port), timeout=PATIENCE)


def serve(**options):
    store = own_server(**options)
    store.set("from-python", "hello")
    print(f"serving at 127.0.0.1:{store.port}")
    sys.stdin.read()


def serve_without_libuv():
    serve(use_libuv=False)


def fails(call):
    try:
        call()
    except dist.DistError as error:
        return type(error).__name__
    raise AssertionError("this call should have failed")


def soon(call):
    timer = threading.Timer(0.1, call)
    timer.start()
    return timer


def transcript(port):
    store, other = client(port), client(port)
    keys_before = store.num_keys()
    replies = [
        store.set("text", "hello"),
        store.append("text", ", world"),
        store.get("text"),
        store.add("count", 5),
        store.add("count", -7),
        store.get("count"),
        store.compare_set("swap", "old", "new"),
        store.compare_set("swap", "", "one"),
        store.compare_set("swap", "", "two"),
        store.compare_set("swap", "one", "two"),
        store.check(["text", "count"]),
        store.check(["text", "absent"]),
        store.multi_set(["a", "b"], [b"\x00\xff", bytes(range(256)) * 4096]),
        store.multi_get(["b", "a"]),
        store.delete_key("a"),
        store.delete_key("a"),
        store.num_keys() - keys_before,
        sorted(key for key in store.list_keys() if "init" not in key),
        fails(lambda: store.wait(["absent"], timedelta(milliseconds=50))),
        store.queue_push("queue", "first"),
        store.queue_push("queue", "second"),
        store.queue_len("queue"),
        store.queue_pop("queue"),
        store.queue_pop("queue", block=False),
        fails(lambda: store.queue_pop("queue", block=False)),
    ]
    for late, blocked in [
        (lambda: other.set("late", "value"), lambda: store.get("late")),
        (lambda: other.queue_push("queue", "third"), lambda: store.queue_pop("queue")),
        (lambda: other.barrier("both", 2), lambda: store.barrier("both", 2)),
    ]:
        timer = soon(late)
        replies.append(blocked())
        timer.join()
    return replies


def compare(port):
    server = own_server()
    for index, (theirs, ours) in enumerate(zip(transcript(server.port), transcript(port), strict=True)):
        assert theirs == ours, f"reply {index}: {theirs!r:.200} from PyTorch, {ours!r:.200} from us"
    print("replies agree")


def gloo(port, rank):
    dist.init_process_group("gloo", store=client(port), rank=int(rank), world_size=2)
    value = torch.tensor([int(rank) + 1])
    dist.all_reduce(value)
    dist.barrier()
    print(f"gloo sum {value.item()}")
    dist.destroy_process_group()


globals()[sys.argv[1]](*sys.argv[2:])
