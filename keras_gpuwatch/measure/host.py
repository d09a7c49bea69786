"""The machine and this process."""

import hashlib
import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from keras_gpuwatch import __version__
from keras_gpuwatch.measure import backends
from keras_gpuwatch.measure.framework import backend_name, keras_of
from keras_gpuwatch.records import Environment


def _cgroup_values(*names: str, root: Path) -> list[list[float]]:
    """The numbers in the named files, for this process's cgroup and each one above that sets them."""
    folders = {root}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            folders.update(root / folder for folder in (own, *own.parents))
    found = []
    for folder in folders:
        with suppress(OSError, ValueError):  # no such file, or "max" for no limit
            found.append([float(word) for name in names for word in (folder / name).read_text().split()])
    return found


def usable_cores(root: Path = Path("/sys/fs/cgroup")) -> float:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    quotas = _cgroup_values("cpu.max", root=root)
    quotas += _cgroup_values("cpu.cfs_quota_us", "cpu.cfs_period_us", root=root / "cpu")
    return float(min([cores, *(quota / period for quota, period in quotas if quota > 0)]))


def free_memory_mb(root: Path = Path("/sys/fs/cgroup")) -> float:
    limits = _cgroup_values("memory.max", root=root)
    limits += _cgroup_values("memory.limit_in_bytes", root=root / "memory")
    within_limits = (limit / 2**20 - resident_mb() for (limit,) in limits)
    return float(min([psutil.virtual_memory().available / 2**20, *within_limits]))


def resident_mb() -> float:
    return float(psutil.Process().memory_info().rss / 2**20)


def cpu_seconds(children: bool) -> dict[int, float]:
    """CPU time of this process (as 0) and of its loader processes, by process id."""
    seconds = {0: time.process_time()}
    # Listing them reads many files, which takes a second while a loader in this process holds the GIL.
    for process in psutil.Process().children(recursive=True) if children else ():
        with suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def environment(model: Any) -> Environment:
    backend = backends.for_model(model)
    rank, world_size, job = backend.cluster(model)
    return Environment(
        backend=backend_name(model),
        backend_version=backend.VERSION,
        keras_version=keras_of(model).__version__,
        python_version=platform.python_version(),
        library_version=__version__,
        system="WSL" if "microsoft" in platform.release().lower() else platform.system(),
        host=platform.node(),
        cores=usable_cores(),
        free_memory_mb=free_memory_mb(),
        rank=rank,
        world_size=world_size,
        job=job and hashlib.sha256(job.encode()).hexdigest()[:12],  # addresses stay out of shared reports
    )
