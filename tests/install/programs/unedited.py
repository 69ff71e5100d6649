"""Programs that never mention tensorhop."""

import atexit
import os
import sys
import threading
import time


def _outlive_the_main_thread(folder):
    while not os.path.exists(f"{folder}.ending"):
        time.sleep(0.005)
    time.sleep(0.5)
    print(os.path.exists(folder))


def child_is_joined_before_earlier_exit_handlers(folder):
    import multiprocessing

    os.mkdir(folder)
    atexit.register(os.rmdir, folder)
    multiprocessing.Process(target=_outlive_the_main_thread, args=(folder,)).start()
    # This handler is the first to run.
    atexit.register(os.mkdir, f"{folder}.ending")


def later_exit_handler_stops_a_child():
    import multiprocessing.connection

    children = []
    atexit.register(lambda: children[0].kill() or print("stopped"))
    children.append(multiprocessing.Process(target=time.sleep, args=(1000,)))
    children[0].start()


def own_pickler():
    import multiprocessing.connection
    import multiprocessing.queues
    import pickle

    class Tagging:
        dumps = staticmethod(lambda obj: pickle.dumps(("tagged", obj)))
        loads = staticmethod(pickle.loads)

    multiprocessing.queues._ForkingPickler = multiprocessing.connection._ForkingPickler = Tagging
    queue, (here, there) = multiprocessing.Queue(), multiprocessing.Pipe()
    queue.put(1)
    here.send(2)
    print(queue.get(), there.recv())


def own_connection():
    import multiprocessing.connection

    class Reversing(multiprocessing.connection.Connection):
        def _send_bytes(self, data):
            super()._send_bytes(bytes(data)[::-1])

        def _recv_bytes(self, maxsize=None):
            import io

            return io.BytesIO(super()._recv_bytes(maxsize).getvalue()[::-1])

    here, there = (Reversing(os.dup(end.fileno())) for end in multiprocessing.Pipe())
    here.send([1, 2])
    here.send([3])
    print(there.recv(), os.read(there.fileno(), 100)[4:5])


def patched_connection():
    import io
    import multiprocessing
    import zlib
    from multiprocessing.connection import Connection

    send, send_bytes, recv_bytes = Connection.send, Connection._send_bytes, Connection._recv_bytes
    Connection.send = lambda end, obj: print("sending") or send(end, obj)
    Connection._send_bytes = lambda end, data: send_bytes(end, zlib.compress(data))
    Connection._recv_bytes = lambda end: io.BytesIO(zlib.decompress(recv_bytes(end).getvalue()))
    here, there = multiprocessing.Pipe()
    here.send(bytes(1 << 20))
    print(len(there.recv()))


class _SaysGoodbye:
    def __init__(self, ends):
        self.ends, self.show = ends, os.write

    def __del__(self):
        self.ends[0].send(b"goodbye")
        self.show(1, self.ends[1].recv())


def first_use_at_exit():
    from multiprocessing.connection import Pipe

    sys.modules["__main__"].last = _SaysGoodbye(Pipe())


def first_use_while_a_thread_imports_torch():
    import importlib
    import multiprocessing

    thread = threading.Thread(target=importlib.import_module, args=("torch",))
    thread.start()
    while "torch" not in sys.modules:
        time.sleep(0.001)
    queue = multiprocessing.Queue()
    queue.put(1)
    thread.join()
    print(queue.get(), sys.modules["torch"].ones(1))


def daemon_makes_a_pool():
    import multiprocessing

    multiprocessing.Lock()
    if os.fork():
        sys.exit(os.wait()[1])
    os.closerange(3, 256)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(abs, (-1,)))


def sends_that_cannot_wait():
    import multiprocessing
    import socket
    import struct

    changes = [
        lambda ours, _: os.set_blocking(ours.fileno(), False),
        lambda ours, _: ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 1)
        ),
        lambda _, theirs: threading.Timer(0.2, theirs.shutdown, [socket.SHUT_RD]).start(),
    ]
    for change in changes:
        ends = multiprocessing.Pipe()
        change(*(socket.socket(fileno=os.dup(end.fileno())) for end in ends))
        try:
            ends[0].send(bytes(8 << 20))
        except OSError as error:
            print(repr(error))


def big_endian_arrays():
    import multiprocessing

    import numpy as np

    with multiprocessing.Pool(1) as pool:
        print(pool.map(repr, [np.ones(size, ">f4") for size in (2, 1 << 18)]))


def pickled_connection():
    import multiprocessing
    import pickle

    here, there = multiprocessing.Pipe()
    copy = pickle.loads(pickle.dumps(here))
    copy.send("through the copy")
    print(there.recv(), flush=True)
    os._exit(0)


def _refuse():
    raise ValueError("no")


class _Unpicklable:
    __reduce__ = staticmethod(_refuse)


def many_tasks_that_do_not_pickle():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as executor:
        futures = [executor.submit(abs, _Unpicklable()) for _ in range(20_000)]
        print(executor.submit(abs, -1).result())
    print({(repr(each.exception()), type(each.exception().__cause__)) for each in futures})


def pools_made_from_their_classes():
    from multiprocessing.pool import Pool, ThreadPool

    import numpy as np

    for cls in (Pool, ThreadPool):
        with cls(2) as pool:
            print([each.sum() for each in pool.imap(np.negative, [np.ones(1 << 18)] * 5)])


def _add_one(tensor):
    tensor += 1


def torch_imported_after_multiprocessing():
    import multiprocessing

    import torch

    tensor = torch.zeros(2).share_memory_()
    child = multiprocessing.get_context("fork").Process(target=_add_one, args=(tensor,))
    child.start()
    child.join()
    context = torch.multiprocessing.get_context("fork")
    loader = torch.utils.data.DataLoader(
        range(6), 2, num_workers=2, multiprocessing_context=context
    )
    print(tensor.tolist(), [batch.tolist() for batch in loader])
    if tensorhop := sys.modules.get("tensorhop"):
        assert tensorhop.is_shared(tensor)
        assert type(torch.multiprocessing.Queue()).__module__.startswith("tensorhop.")
