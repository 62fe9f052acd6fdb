"""Real processes in one process group, which outlive a test because they are slow to start."""

import datetime
import faulthandler
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
DIED = "the process died"
_PATIENCE_SECONDS = 240

# Each rank is forked from one process that has imported torch, and has not touched CUDA.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "pytest"])


def _serve(pipe, backend, rendezvous, rank, count, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE_SECONDS / 4)
    dist.init_process_group(backend, rendezvous, timeout, world_size=count, rank=rank)
    while True:
        function, args = pipe.recv()
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS - 1, file=sys.__stderr__)
        try:
            function(*args)
            pipe.send(None)
        except BaseException:  # pytest's failures are no `Exception`s
            pipe.send(traceback.format_exc())
            os._exit(1)  # or the others would wait out the group's timeout
        faulthandler.cancel_dump_traceback_later()


class Ranks:
    """`ranks(function, *args)` runs it on every rank. After a failure, new processes start."""

    def __init__(self, count, backend="gloo"):
        self._count, self._backend = count, backend
        self._processes, self._pipes = [], []

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        return self

    def __exit__(self, *error):
        self._stop()
        self._folder.cleanup()

    def __call__(self, function, *args):
        __tracebackhide__ = True
        errors = self.errors(function, *args)
        if any(errors):
            raise AssertionError("\n".join(f"rank {r}: {e}" for r, e in enumerate(errors) if e))

    def errors(self, function, *args):
        """Each rank's traceback, or None."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        errors = list(map(self._reply, self._pipes))
        if any(errors):
            self._stop()
        return errors

    @staticmethod
    def _reply(pipe):
        try:
            return pipe.recv() if pipe.poll(_PATIENCE_SECONDS) else "it hangs"
        except (EOFError, ConnectionError):
            return DIED

    def _start(self):
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        environment = os.environ | LOOPBACK | {"GEMM_DISPATCH_CACHE_DIR": str(folder)}
        for rank in range(self._count):
            pipe, far_end = _context.Pipe()
            group = self._backend, (folder / "rendezvous").as_uri(), rank, self._count
            process = _context.Process(target=_serve, args=(far_end, *group, environment))
            process.start()
            far_end.close()
            self._processes.append(process)
            self._pipes.append(pipe)

    def _stop(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []


def torchrun(count, *arguments, **variables):
    """The finished command, run on this machine's loopback."""
    launcher = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
    command = sys.executable, "-m", "torch.distributed.run", *launcher, *map(str, arguments)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            output = process.communicate(timeout=_PATIENCE_SECONDS)
        finally:
            process.terminate()  # unlike `kill`, it lets torchrun end its workers
    return subprocess.CompletedProcess(command, process.returncode, *output)
