"""Groups of gloo processes that stay up between tests, as starting one takes longer than most tests."""

import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import psutil

SECONDS = 200
_MOST_THREADS = 250  # Each trainer leaves process groups behind, whose polling threads would come to starve the rest.
_PRELOADED = ["tests.parity", "peft", "torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils"]
_PRELOADED += [f"pawl.components.trainers.{name}" for name in ("torch_building", "sharding.rank_group")]


class RankProcesses:
    def __init__(self, size, folder, seconds=SECONDS):
        self._seconds = seconds
        self.size, self._folder, self._starts, self._members = size, folder, 0, []

    def run(self, function, *arguments):
        """Call a module-level function on every rank, and return the results. A failure restarts the processes."""
        if not self._members:
            self._start()
        results, waiting = {}, [pipe for _, pipe in self._members]
        try:
            for pipe in waiting:
                pipe.send((function, arguments))
            while waiting:
                ready = wait(waiting, self._seconds)
                assert ready, "the ranks hang"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, failure
                    waiting.remove(pipe)
        except BaseException:
            self.close()
            raise
        ordered = [results[pipe] for _, pipe in self._members]
        if psutil.Process(self._members[0][0].pid).num_threads() > _MOST_THREADS:
            self.close()
        return ordered

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.join()
        self._members = []

    def _start(self):
        # Forked from a server that has made the slow imports once.
        context, self._starts = multiprocessing.get_context("forkserver"), self._starts + 1
        context.set_forkserver_preload(_PRELOADED)
        store = self._folder / f"store-{self.size}-{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._members.append((process, ours))


def _serve(rank, size, store, pipe):
    import torch
    import torch.distributed as dist
    from transformers.utils import logging

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    store, limit = dist.FileStore(str(store), size), timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
