"""Replaces a cluster's jobs when they end, as at a time limit. Dask's `scale` does not."""

import time
from typing import Any

LOOK_EVERY, GONE_AFTER = 1.0, 5.0  # seconds; a nanny brings its worker back sooner


class Renewal:
    def __init__(self, client: Any) -> None:
        self._client, self._cluster = client, client.cluster
        self._seen: dict[Any, float] = {}  # when each job last had a worker
        self._looked = self.had_workers = time.monotonic()

    def tick(self) -> None:
        if (now := time.monotonic()) - self._looked < LOOK_EVERY:
            return
        self._looked = now
        if self._client.status == "running" and self._client.nthreads():
            self.had_workers = now
        if (jobs := getattr(self._cluster, "worker_spec", None)) is None:
            return  # it is not ours, or it has an operator that does this
        names = {
            str(each["name"]) for each in list(self._cluster.scheduler_info["workers"].values())
        }
        for job, spec in list(jobs.items()):
            if names & {f"{job}{suffix}" for suffix in spec.get("group", [""])}:
                self._seen[job] = now
            elif now - self._seen.get(job, now) > GONE_AFTER:
                jobs.update(self._cluster.new_worker_spec())  # first, or it gets the same name
                del self._seen[job], jobs[job]
                self._cluster.scale(len(self._cluster.plan))
