"""Shows what the workers of a local Ray print. Ray would use a whole process for that, and lose the last lines."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from ray._private.log_monitor import LogMonitor
from ray._private.worker import print_worker_logs

_POLL_SECONDS = 0.5
# Ray repeats this every ten seconds on a disk that is 95% full. It is about spilling objects, which a run does not do.
_SPILLING_WARNING = "file_system_monitor"


class WorkerOutput(LogMonitor):
    """Ray's reader of a node's log files, which here prints their new lines in this process."""

    def __init__(self, node: Any) -> None:
        super().__init__(node.node_ip_address, node.get_logs_dir_path(), node.get_gcs_client(), psutil.pid_exists)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Print the workers' lines from a thread, up to the last one that was written within the block."""
        ended = threading.Event()

        def follow() -> None:
            with suppress(FileNotFoundError):  # A cleaner of temporary files has taken the logs.
                while not ended.wait(_POLL_SECONDS):
                    self._print_new_lines()
                self._print_new_lines()
                self._close_all_files()

        thread = threading.Thread(target=follow, name="pawl-worker-output", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(10)  # A worker that was left running may never stop printing.

    def _print_new_lines(self) -> None:
        self.update_log_filenames()
        self.open_closed_files()
        while self.check_log_files_and_publish_updates():
            pass

    def _publish_logs(self, data: dict[str, Any]) -> None:
        lines = [line for line in data["lines"] if data["pid"] != "raylet" or _SPILLING_WARNING not in line]
        batch: dict[str, Any] = data | {"lines": lines, "localhost": self.ip}
        with suppress(OSError, ValueError):  # The reader has gone, which is no reason to end a run.
            print_worker_logs(batch, sys.stderr if data["is_err"] else sys.stdout)
