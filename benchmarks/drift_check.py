"""The drift check's own share of a training step, on two ranks with gloo.

    python benchmarks/drift_check.py

It is the CPU time spent inside the check's methods over the CPU time of the process, so other load on the
machine hardly changes it. The few bytes that the check adds to a host message are left out.
"""

import time
from functools import partial

from ddp_step import MODELS, WARM_UP, training_step
from measuring import table
from steps import on_ranks, parse_arguments

from ddpfix.grad_sync.drift.detector import DriftDetector
from ddpfix.grad_sync.drift.initialisation import Initialisation
from ddpfix.grad_sync.drift.without_exchange import UpdatesWithoutExchange


class Stopwatch:
    """Adds up the calling thread's CPU time in the public methods of some classes."""

    def __init__(self, *classes):
        self.seconds, self._is_running = 0.0, False
        for kind in classes:
            for name, method in list(vars(kind).items()):
                if callable(method) and not name.startswith("_"):
                    setattr(kind, name, self._timed(method))

    def _timed(self, method):
        def timed(*args, **kwargs):
            if self._is_running:
                return method(*args, **kwargs)
            self._is_running, start = True, time.thread_time()
            result = method(*args, **kwargs)
            self.seconds += time.thread_time() - start
            self._is_running = False
            return result

        return timed


def measure(scale, rounds):
    stopwatch, rows = Stopwatch(DriftDetector, Initialisation, UpdatesWithoutExchange), []
    for name in list(MODELS)[:2]:
        step = training_step(name, "ddpfix", scale)
        for _ in range(WARM_UP):
            step()
        stopwatch.seconds, start = 0.0, time.process_time()
        for _ in range(rounds):
            step()
        total, check = time.process_time() - start, stopwatch.seconds
        rows.append([name, 1000 * total / rounds, f"{1000 * check / rounds:.3f}", f"{check / total:.2%}"])
    return rows


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    rows = on_ranks(partial(measure, arguments.scale, arguments.rounds))
    print(table(["model", "step, ms", "check, ms", "share"], rows))
