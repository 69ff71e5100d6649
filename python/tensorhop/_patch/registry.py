"""Every change that tensorhop makes to another module: what it changes, why, and where.

A patch relies on how its module is written, which any release may change. So it first checks all
its targets, and if one is not as expected it changes nothing: the program then runs without that
feature. `tensorhop doctor` prints this list, with the outcome of each check.

A target is the path of an attribute within the patch's module:

- `Class.name` only has to exist.
- `Class.name(a, b)` is a function with just these parameters, after `self`.
- `Class.name(...)` is any function, for a wrapper that passes its arguments on.
- `Class.name(.a, .b)` is a function that uses these attributes, such as an `__init__`.

Hooks that a module offers to everybody, such as `os.register_at_fork`, need no entry.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

PATCHES: list["Patch"] = []


def is_function_of(function: object, *packages: str) -> bool:
    """By its type too, since a proxy passes on the attributes of what it wraps."""
    home = function.__globals__.get("__name__", "") if type(function) is types.FunctionType else ""
    return home.partition(".")[0] in packages


class Patch:
    """It `replaces` some targets, `adds` others, and only `reads` the rest.

    The code is in the file `where`, and may use it once `module` has been imported.
    """

    def __init__(
        self,
        name: str,
        module: str,
        *,
        where: str,
        why: str,
        replaces: Sequence[str] = (),
        adds: Sequence[str] = (),
        reads: Sequence[str] = (),
    ) -> None:
        self.name, self.module, self.where, self.why = name, module, where, why
        self.replaces, self.adds, self.reads = replaces, adds, reads
        # What each path that has been changed had at first, and has now.
        self._originals: dict[str, Any] = {}
        self._replacements: dict[str, Any] = {}
        # Not a `cached_property`, whose lock a fork could catch taken.
        self.mismatch: Callable[[], str | None] = functools.cache(self._find_mismatch)
        PATCHES.append(self)

    @property
    def changes(self) -> list[str]:
        """The paths that it sets."""
        return [target.partition("(")[0] for target in (*self.replaces, *self.adds)]

    @property
    def is_applied(self) -> bool:
        return bool(self._replacements)

    def fits(self) -> bool:
        """Whether every target was as expected when it was first looked at."""
        return self.mismatch() is None

    def original(self, path: str) -> Any:
        """A target as it was before this patch. None if there is no such thing."""
        return self._originals[path] if path in self._originals else self._find(path)

    def is_standard(self, path: str) -> bool:
        """False for a function or a class that the program has replaced by its own."""
        found = self._find(path)
        return found is self._replacements.get(path) or not self._is_foreign(found)

    def apply(self, replacements: dict[str, Any]) -> bool:
        """Set all these paths, or none if the patch does not fit. Returns whether it does."""
        if unlisted := replacements.keys() - self.changes:
            raise KeyError(f"the patch {self.name!r} does not list {sorted(unlisted)}")
        if not self.fits():
            return False
        for path, new in replacements.items():
            owner, _, name = path.rpartition(".")
            self._originals.setdefault(path, self._find(path))
            setattr(self._find(owner), name, new)
            self._replacements[path] = self._find(path)
        return True

    def wrap(self, wrappers: dict[str, Callable[[Any], Any]]) -> bool:
        """The same, where each new function is made from the old one, and takes its name."""
        paths = wrappers if self.fits() else ()
        olds = {path: self.original(path) for path in paths}
        return self.apply({at: functools.wraps(old)(wrappers[at](old)) for at, old in olds.items()})

    def surround(self, wrappers: dict[str, Callable[..., Any]]) -> bool:
        """The same, where each is called with the old function first. That costs one more frame."""
        return self.wrap({at: functools.partial(_method, it) for at, it in wrappers.items()})

    def _find(self, path: str) -> Any:
        module = sys.modules.get(self.module)
        try:
            return operator.attrgetter(path)(module) if path else module
        except AttributeError:
            return None

    def _is_foreign(self, function: Any) -> bool:
        if isinstance(function, type):
            return function.__module__ != self.module
        function = function.__func__ if type(function) is types.MethodType else function
        is_inherited = type(function) is types.MethodDescriptorType
        return not (is_inherited or is_function_of(function, self.module.partition(".")[0]))

    def _find_mismatch(self) -> str | None:
        owners = [path.rpartition(".")[0] for path in self.adds]
        for target in (*self.replaces, *self.reads, *owners):
            path, is_function, expected = target.removesuffix(")").partition("(")
            if (found := self._find(path)) is None or (is_function and not callable(found)):
                return f"{self.module} has no {target}"
            # What the program has put there may name its parameters as it likes.
            if expected == "..." or not is_function or self._is_foreign(found):
                continue
            if hasattr(found, "__code__") and not _is_like(found.__code__, expected):
                return f"{self.module}.{path} has changed: it was {target}"
        return None


def _method(wrapper: Callable[..., Any], old: Any) -> Any:
    return lambda *args, **kwargs: wrapper(old, *args, **kwargs)


def _is_like(code: Any, expected: str) -> bool:
    if expected.startswith("."):
        return set(expected[1:].split(", .")) <= set(code.co_names)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return ", ".join(name for name in names if name not in ("self", "cls")) == expected


_FACTORIES = (
    *("Queue(maxsize)", "JoinableQueue(maxsize)", "SimpleQueue()", "Pipe(duplex)"),
    *("Pool(processes, initializer, initargs, maxtasksperchild)", "Event()", "Lock()", "RLock()"),
    *("Semaphore(value)", "BoundedSemaphore(value)", "Condition(lock)"),
    *("Barrier(parties, action, timeout)", "Value(typecode_or_type, lock)"),
    *("Array(typecode_or_type, size_or_initializer, lock)", "RawValue(typecode_or_type)"),
    "RawArray(typecode_or_type, size_or_initializer)",
)
CONTEXTS = Patch(
    "contexts",
    "multiprocessing.context",
    where="_patch/install.py",
    why="After `install`, programs get tensorhop's queues, pipes, pools, locks and values, also "
    "through the names that they had imported from `multiprocessing` before.",
    # Not their base class: a context of another library may have its own way to start a child.
    replaces=[
        f"{method}Context.{factory}"
        for method in ("Default", "Fork", "Spawn", "ForkServer")
        for factory in _FACTORIES
    ],
    reads=["_default_context"],
)
PROCESSES = Patch(
    "processes",
    "multiprocessing.process",
    where="_patch/install.py",
    why="After `install`, every child shares its parent's heap, and a spawned one gets large "
    "arguments through it.",
    replaces=["BaseProcess.start()", "BaseProcess.join(timeout)", "BaseProcess.__reduce_ex__"],
    reads=["_current_process._config"],
)
PIPES = Patch(
    "pipes",
    "multiprocessing.connection",
    where="_patch/install.py",
    why="After `install`, a connection's large messages go through the heap. The class itself is "
    "changed, since other libraries' picklers know a connection by its exact type.",
    replaces=[
        *("Connection.send(obj)", "Connection.recv()", "Connection._poll(timeout)"),
        *("Connection._send_bytes(buf)", "Connection._recv_bytes(maxsize)", "Connection.close()"),
        *("Connection.__getstate__", "wait(object_list, timeout)"),
    ],
    adds=["Connection._anchor", "Connection._by_value", "Connection._unread"],
    reads=["Connection._send", "Connection._recv", "Connection._check_closed", "reduce_connection"],
)
OWN_MODULES = Patch(
    "own modules",
    "multiprocessing.spawn",
    where="_patch/install.py",
    why="tensorhop loads before a spawned child has its parent's `sys.path`. A module of the "
    "program, such as a `resource.py`, must not then lose to the standard one that it loaded.",
    replaces=["_fixup_main_from_name(mod_name)", "_fixup_main_from_path(main_path)"],
)
TICKETS = Patch(
    "tickets",
    "multiprocessing.reduction",
    where="_pickle/tickets.py",
    why="Shared tensors stay shared in standard pipes and queues, and in a child's arguments. This "
    "outranks PyTorch's reducers, which would move them away, but not the program's own.",
    replaces=["ForkingPickler.dump(...)"],
    reads=["ForkingPickler._extra_reducers"],
)
POOLS = Patch(
    "standard pools",
    "multiprocessing.pool",
    where="multiprocessing/pool/_pipes.py",
    why="A pool that is made from the standard class reaches into its queues, so those have real "
    "pipes. Their large messages go through the heap, and no thread spins on an unread result.",
    replaces=[
        "Pool._setup_queues(._inqueue, ._outqueue, ._quick_put, ._quick_get, ._ctx)",
        "Pool._wait_for_updates(sentinels, change_notifier, timeout)",
    ],
)
EXECUTORS = Patch(
    "executors",
    "concurrent.futures.process",
    where="multiprocessing/_executor.py",
    why="An executor whose context makes tensorhop's queues sends its tasks as a pool does. Its "
    "workers also end with their parent.",
    replaces=[
        *("ProcessPoolExecutor.submit(fn)", "ProcessPoolExecutor.map(._process_chunk)"),
        "ProcessPoolExecutor._spawn_process()",
    ],
    reads=[
        *(
            f"ProcessPoolExecutor.__init__(.{name})"
            for name in (
                *("_call_queue", "_result_queue", "_work_ids", "_pending_work_items", "_processes"),
                *("_mp_context", "_initializer", "_initargs", "_max_tasks_per_child", "_broken"),
                *("_max_workers", "_queue_count", "_safe_to_dynamically_spawn_children"),
            )
        ),
        "ProcessPoolExecutor.shutdown(._shutdown_lock, ._shutdown_thread)",
        "ProcessPoolExecutor.shutdown(._cancel_pending_futures)",
        "ProcessPoolExecutor.shutdown(._executor_manager_thread, ._executor_manager_thread_wakeup)",
        *("ProcessPoolExecutor._launch_processes(._spawn_process)", "_process_worker(...)"),
        "ProcessPoolExecutor._adjust_process_count(...)",
        "ProcessPoolExecutor._start_executor_manager_thread(...)",
        *("_python_exit(._threads_wakeups, ._global_shutdown)", "_ThreadWakeup.clear(._reader)"),
        *("_WorkItem.__init__(future, fn, args, kwargs)", "_process_chunk(fn, chunk)"),
        *("_ExceptionWithTraceback.__init__(exc, tb)", "_RemoteTraceback", "_CallItem"),
        "_SafeQueue._on_queue_feeder_error(e, obj)",
        "_base.Future.__init__(._condition, ._state, ._result, ._exception, ._waiters)",
    ],
)
LOKY_RESULTS = Patch(
    "joblib's results",
    "joblib.externals.loky.backend",
    where="multiprocessing/_joblib.py",
    why="After `install`, the large results of joblib's default backend go through the heap.",
    replaces=["queues.SimpleQueue.put(._reducers, ._wlock, ._writer, .send_bytes, .dumps)"],
    reads=["reduction.get_loky_pickler()", "reduction.dump(obj, file, reducers, protocol)"],
)
LOKY_LAUNCH = Patch(
    "joblib's workers",
    "joblib.externals.loky.backend.fork_exec",
    where="_start/loky.py",
    why="The workers of joblib's default backend come from a template too.",
    replaces=["fork_exec(cmd, keep_fds, env)"],
)
MANAGERS = Patch(
    "managers",
    "multiprocessing.managers",
    where="multiprocessing/_managers.py",
    why="An entry in `listener_client` gives the drop-in's managers its connections. A server "
    "answers `shutdown` twice, so its client stays: the server would otherwise format a traceback "
    "for nobody, which takes as long as the rest of its exit.",
    replaces=[
        "BaseManager._finalize_manager(process, address, authkey, state, _Client, shutdown_timeout)"
    ],
    reads=["listener_client"],
)
CHILDS_END = Patch(
    "a child's end",
    "multiprocessing.util",
    where="_activity.py",
    why="A child shows its name, and its last finalizer tells an exit from a kill.",
    reads=["process._current_process._name", "threading._active"],
)
CLEAN_EXIT = Patch(
    "clean exit",
    "threading",
    where="_activity.py",
    why="A child that is killed while it waits for its threads must not count as having exited, or "
    "its locks would stay taken.",
    replaces=["_shutdown()"],
)
LAUNCH = Patch(
    "warm starts",
    "multiprocessing.util",
    where="_start/spawning.py",
    why="A spawned child comes from a template that has imported its libraries, where that cannot "
    "change a result.",
    replaces=["spawnv_passfds(path, args, passfds)"],
)
FORK_SERVER = Patch(
    "warm fork server",
    "multiprocessing.forkserver",
    where="_start/fork_server.py",
    why="A fork server that has preloaded nothing gets its children from a template too.",
    replaces=["connect_to_new_process(fds)", "os"],
    reads=["_serve_one(child_r, fds, unused_fds, handlers)", "main(.fork, ._serve_one)"],
)
PREPARATION = Patch(
    "preparation",
    "multiprocessing.spawn",
    where="_start/first_child.py",
    why="A first child notes its imports as it prepares, and a warm one has prepared already.",
    replaces=["prepare(data)", "_main(fd, parent_sentinel)"],
    reads=["get_preparation_data(name)", "get_command_line(...)"],
)
IMPORTS = Patch(
    "imports",
    "importlib._bootstrap",
    where="_start/watch.py",
    why="While a child prepares, it notes each import, or is handed the template's modules for it.",
    replaces=["_find_and_load(...)"],
    reads=["_gcd_import"],
)
DRAWS = Patch(
    "draws",
    "random",
    where="_start/draws.py",
    why="While a template imports, it notices what must be drawn afresh for each child.",
    replaces=["Random.seed(a, version)", "_urandom", "_os.urandom", "_os.getpid"],
    reads=["_inst"],
)
SPAWN_ERRORS = Patch(
    "spawn's errors",
    "torch.multiprocessing.spawn",
    where="multiprocessing/_failures.py",
    why="PyTorch's `spawn` and the drop-in's raise the same classes, so that one `except` clause "
    "catches both.",
    replaces=["ProcessException", "ProcessRaisedException", "ProcessExitedException"],
    adds=["ProcessException.pid", "ProcessException.error_pid"],
)
SHARE_MEMORY = Patch(
    "share_memory_",
    "torch",
    where="_torch/patches.py",
    why="With the drop-in, PyTorch shares tensors and collates batches on the heap, and reports "
    "such memory as shared.",
    replaces=[
        *("UntypedStorage.is_shared()", "UntypedStorage.share_memory_(...)"),
        *("UntypedStorage._new_shared(size, device)", "Tensor.share_memory_()"),
    ],
)
PIN_THREAD = Patch(
    "pin thread",
    "torch.utils.data._utils.pin_memory",
    where="_torch/loaders.py",
    why="With the drop-in, a loader pins a large batch where it lies, instead of copying it.",
    replaces=["_pin_memory_loop(...)"],
)
WORKER_LOOP = Patch(
    "one pickle",
    "torch.utils.data._utils.worker",
    where="_start/datasets.py",
    why="A loader's dataset is pickled once for all the workers of an epoch.",
    reads=["_worker_loop(...)"],
)
RECORD_STREAM = Patch(
    "record_stream",
    "torch",
    where="_torch/record_stream.py",
    why="The `cudaMallocAsync` allocator would fail an assertion on a received tensor.",
    replaces=["Tensor.record_stream(...)"],
)
COLLECTING = Patch(
    "ipc_collect",
    "torch",
    where="_torch/collecting.py",
    why="`ipc_collect` and `empty_cache` also get back the memory of lent tensors that everybody "
    "has dropped.",
    # Only CUDA builds have them. The public functions call these, however they were imported.
    adds=["_C._cuda_ipc_collect", "_C._cuda_emptyCache"],
)
_CAPTURES = "Releasing a dropped tensor would invalidate a graph capture, so it waits for the end."
TORCH_CAPTURES = Patch(
    "torch's captures",
    "torch",
    where="_patch/captures.py",
    why=_CAPTURES,
    replaces=["cuda.CUDAGraph.capture_begin(...)", "cuda.CUDAGraph.capture_end(...)"],
    # Only newer releases have it.
    adds=["cuda.CUDAGraph.capture_end_pre"],
)
CUPY_CAPTURES = Patch(
    "cupy's captures",
    "cupy",
    where="_patch/captures.py",
    why=_CAPTURES,
    replaces=[
        f"cuda.{cls}.{method}_capture(...)"
        for cls in ("Stream", "ExternalStream")
        for method in ("begin", "end")
    ],
)
_REPORT = "Only under `run --report`: "
TIMED_WORKERS = Patch(
    "timed workers",
    "multiprocessing.process",
    where="_report/workers.py",
    why=f"{_REPORT}each child's start and end are timed.",
    replaces=[f"BaseProcess.{name}(...)" for name in ("start", "join", "kill", "_bootstrap")],
)
FORKS_ENDS, FORK_SERVERS_ENDS = (
    Patch(
        f"ends under {method}",
        f"multiprocessing.popen_{method}",
        where="_report/workers.py",
        why=f"{_REPORT}a child's exit status is noted, even if nobody joins it.",
        replaces=["Popen.poll(...)"],
    )
    for method in ("fork", "forkserver")
)
TIMED_LOADERS = Patch(
    "timed loaders",
    "torch.utils.data.dataloader",
    where="_report/loaders.py",
    why=f"{_REPORT}a loop's waits for its loader are timed.",
    replaces=[
        *("DataLoader.__init__(...)", "DataLoader.__iter__(...)"),
        "_BaseDataLoaderIter.__next__(...)",
    ],
)
TIMED_FUTURES, TIMED_JOIN, TIMED_SHUTDOWN = (
    Patch(
        f"timed {name}",
        module,
        where="_report/callers.py",
        why=f"{_REPORT}a caller's waits for its workers are timed.",
        replaces=[f"{target}(...)"],
    )
    for name, module, target in (
        ("futures", "concurrent.futures._base", "_create_and_install_waiters"),
        ("join", "multiprocessing.pool", "Pool.join"),
        ("shutdown", "concurrent.futures.process", "ProcessPoolExecutor.shutdown"),
    )
)
STANDARD_QUEUES, MULTIPROCESS_QUEUES = (
    Patch(
        f"{package}'s queues",
        f"{package}.queues",
        where="_report/asides.py",
        why=f"{_REPORT}queues that are not tensorhop's are listed.",
        replaces=["Queue.__init__(...)", "SimpleQueue.__init__(...)"],
    )
    for package in ("multiprocessing", "multiprocess")
)
SHARED_MEMORY = Patch(
    "SharedMemory",
    "multiprocessing.shared_memory",
    where="_report/asides.py",
    why=f"{_REPORT}blocks in /dev/shm are listed.",
    replaces=["SharedMemory.__init__(...)"],
)
TORCHS_SHARING = Patch(
    "torch's sharing",
    "torch.storage",
    where="_report/asides.py",
    why=f"{_REPORT}tensors that PyTorch shares by itself are listed.",
    replaces=["UntypedStorage._share_fd_cpu_(...)", "UntypedStorage._share_filename_cpu_(...)"],
)
