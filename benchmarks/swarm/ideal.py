"""The same policies, taking tasks in the same order, on a scheduler with no overhead."""

from collections import deque

from benchmarks.swarm.loads import WORKERS, Load


def makespan(load: Load, policy: str, first: int) -> float:
    """Round robin deals the first task to the worker `first`."""
    shared = policy == "pull"
    backlogs = [deque[int]() for _ in range(1 if shared else WORKERS)]
    coming = deque(range(len(load.seconds)))
    free_at, topics, now = [0.0] * WORKERS, [-1] * WORKERS, 0.0

    def start(worker: int, task: int) -> None:
        cold_s = 0 if topics[worker] == task % WORKERS else load.cold_s
        free_at[worker], topics[worker] = (
            now + load.seconds[task] * load.factor(worker) + cold_s,
            task % WORKERS,
        )

    while True:
        while coming and load.arrivals[coming[0]] <= now:
            task = coming.popleft()
            backlogs[(first + task) % len(backlogs)].append(task)
        for worker in range(WORKERS):
            if free_at[worker] <= now and (own := backlogs[worker % len(backlogs)]):
                start(worker, own.popleft())
        for worker in range(WORKERS) if policy == "stealing" else ():
            if free_at[worker] <= now and (longest := max(backlogs, key=len)):
                start(worker, longest.pop())
        later = [each for each in free_at if each > now] + ([load.arrivals[coming[0]]] if coming else [])
        if not later:
            return now
        now = min(later)
