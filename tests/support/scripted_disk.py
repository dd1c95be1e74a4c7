"""A cache on disk whose jobs run only when a test says so, on the test's own thread."""

from collections import deque
from concurrent.futures import Future

from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.disk.folder import PageFolder


class ScriptedWorkers:
    def __init__(self):
        self.jobs, self.is_slow = deque(), False

    def submit(self, job, worth_s):
        self.jobs.append((future := Future(), job))
        return future

    def work(self, count=float("inf")):
        while self.jobs and (count := count - 1) >= 0:
            future, job = self.jobs.popleft()
            if future.set_running_or_notify_cancel():
                future.set_result(job())


class ScriptedDisk:
    """Give it to `scripted_engine` as `disk`. All its engines share one folder."""

    def __init__(self, path, capacity=1 << 30):
        self.path, self.capacity, self.workers = path, capacity, []

    def __call__(self, backend):
        folder = PageFolder(str(self.path), self.capacity)
        return DiskCache(folder, repr(backend.shape), backend, backend.shape, self._make_workers)

    def work(self):
        for workers in self.workers:
            workers.work()

    def files(self, pattern="*.*"):
        return sorted(self.path.glob(f"*/{pattern}"))

    def _make_workers(self, name, num_threads):
        self.workers.append(ScriptedWorkers())
        return self.workers[-1]


def damage(path, rng, others=()):
    """Spoils a file in one of the ways that disks, programs and people do."""
    data = bytearray(path.read_bytes())
    match rng.choice(["bit", "cut", "longer", "zeros", "gone", "swapped"] if data else ["longer"]):
        case "bit":
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        case "cut":
            del data[rng.randrange(len(data)) :]
        case "longer":
            data += b"\0"
        case "swapped" if set(others) - {path}:
            data = rng.choice(sorted(set(others) - {path})).read_bytes()
        case "gone":
            return path.unlink()
        case _:
            data = bytes(len(data))
    return path.write_bytes(data)
