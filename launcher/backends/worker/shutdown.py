"""Stops workers. A running trial gets a moment to record its interruption, or else the grace period."""

import signal
import threading
import time
from collections.abc import Callable, Iterable

from launcher.backends.worker.handle import SECONDS_TO_EXIT, Worker, with_members
from launcher.backends.worker.lost import settle_lost
from launcher.backends.worker.process import Process
from launcher.errors import say
from launcher.job.process import signals

_SECONDS_TO_STOP = 1.2
_SECONDS_TO_RECORD = 1


def _await_exits(live: dict[Worker, Process], hurry: bool, is_urgent: Callable[[], bool]) -> None:
    start, grace = time.monotonic(), 0.0
    while alive := [worker for worker in live if live[worker].child.poll() is None]:
        saving = [worker for worker in alive if worker.may_be_saving()]
        if saving and not grace and (grace := saving[0].request.options.grace):
            say(f"Running jobs have {grace:g} s to save and return. Ctrl-C again stops them at once.")
        if is_urgent():
            return
        seconds = _SECONDS_TO_STOP if hurry or signals.received() else SECONDS_TO_EXIT
        if (waited := time.monotonic() - start) > seconds + grace:
            return
        if waited > seconds:
            if not saving:
                return
            for worker in set(alive).difference(saving):
                live[worker].child.send_signal(signal.SIGKILL)
        time.sleep(0.005)


def stop(
    workers: Iterable[Worker], *, hurry: bool, is_urgent: Callable[[], bool] = signals.is_urgent
) -> None:
    everyone = with_members(workers)
    live = {worker: worker.process for worker in everyone if worker.process}
    for worker, process in live.items():
        if worker.working or hurry:
            process.child.send_signal(signal.SIGTERM)
        else:  # An orderly exit, since the job may have exit handlers with work to do.
            process.send(None)
    _await_exits(live, hurry, is_urgent)
    recorders = []
    for worker in everyone:
        _, output, left = worker.release()
        worker.close()
        started = {
            trial.id for trial in left.trials if worker in live
        }  # Their `Started` may still be unread.
        lost = worker.request.output_dir, left, started, "interrupted", None, output
        recorders.append(threading.Thread(target=settle_lost, args=lost, daemon=True))
        recorders[-1].start()
    # A store that does not answer must not hold up Ctrl-C. A record that is left reads as `killed`.
    deadline = time.monotonic() + _SECONDS_TO_RECORD
    for recorder in recorders:
        recorder.join(max(deadline - time.monotonic(), 0) if signals.received() else None)
