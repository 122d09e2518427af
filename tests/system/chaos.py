"""Random faults across many jobs: `python -m tests.system.chaos [FAULTS] [SEED] [--cluster]`.

Each job must end as the same run as an unbroken one, with the same artifacts, and nothing may be
left behind. It takes root, to mount its own small disks and to make the cluster's hosts.
"""

import argparse
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.runs import Poller, listener, result, stateful_config
from tests.support.service import ENDED, alive, wait_until
from tests.support.sites import covered, filled, frozen, own_site

SEEDS = (0, 1)
JOBS_AT_ONCE = 3
POLL_SECONDS = 0.1

# How often each fault is drawn. Those that start a new Ray or torch cost seconds, and are rare.
CHEAP = {
    "kill_rank": 40,
    "pause": 15,
    "preempt": 15,
    "cancel": 4,
    "freeze_rank": 3,
    "kill_actor": 3,
}
DISKS = {"fill_disk": 5, "lose_storage": 5, "slow_storage": 4, "write_protect_storage": 3}
SLOW = {"freeze_actor": 0.5, "kill_service": 0.5, "stop_service": 0.5, "kill_scheduler": 0.5}
ONE_MACHINE = {"freeze_service": 0.5, "clean_tmp": 0.5}
SEVERAL_NODES = {
    "kill_node": 0.5,
    "stop_node": 0.5,
    "unplug_node": 0.5,
    "freeze_node": 0.5,
    "clean_node_tmp": 0.5,
}


class Chaos:
    def __init__(self, site, seed):
        self.site, self.service = site, site.service
        self.random = random.Random(seed)
        self.open = {}
        self.checked = self.cancelled = 0
        self.priority = 0
        self.expected = {}
        self.configs = {}
        for kind in [(count, seed) for count in (1, 2) for seed in SEEDS]:
            self.expected[kind] = self.outcome(self.service.submit(self.config(*kind, pause=0)))
            self.configs[kind] = self.config(*kind, pause=0.02)

    def config(self, count, seed, pause):
        listeners = listener("Slow", seconds=pause), listener("Journal")
        changes = {"devices": {"count": count}, "seed": seed, "max_restarts": 10_000}
        return stateful_config(self.service, *listeners, **changes)

    def outcome(self, job_id):
        run, path = result(self.service, job_id), f"/v1/jobs/{job_id}/artifacts"
        names = [artifact["name"] for artifact in self.service.get(path)["artifacts"]]
        assert "journal.txt" in names
        return run | {name: self.service.http.get(f"{path}/{name}").content for name in names}

    def run(self, faults, weights, *, each_first=False):
        """With `each_first`, every kind of fault comes once before any is drawn."""
        done = Counter()
        while done.total() < faults:
            self.wait(self.top_up_and_find_ranks)
            time.sleep(self.random.uniform(0, 0.6))  # The moment of the fault is random too.
            unseen = [name for name in weights if each_first and name not in done]
            (fault,) = unseen[:1] or self.random.choices(list(weights), list(weights.values()))
            if ranks := self.ranks():
                with suppress(psutil.NoSuchProcess):
                    if getattr(self, fault)(self.random.choice(ranks)) is not False:
                        done[fault] += 1
                        if done.total() % 25 == 0:
                            print(f"{done.total()} faults, {self.checked} jobs checked", flush=True)
        self.wait(lambda: self.check_ended() or not self.open)
        return done

    def wait(self, condition):
        wait_until(lambda: condition() or time.sleep(POLL_SECONDS), 300, self.describe)

    def describe(self):
        jobs = [(j["id"], j["state"], j["reason"]) for j in map(self.service.job, self.open)]
        return f"{jobs}\n{self.service.get('/v1/cluster')}\n{self.service.log.read_text()[-5000:]}"

    def ranks(self):
        """A job that was cancelled and deleted may hold its devices for a moment longer."""
        return [d for d in self.service.devices() if d["pid"] and d["job"] in self.open]

    def timeline(self, job_id):
        return self.service.get(f"/v1/jobs/{job_id}/timeline")["timeline"]

    def top_up_and_find_ranks(self):
        self.check_ended()
        while len(self.open) < JOBS_AT_ONCE:
            kind = self.random.choice(list(self.expected))
            job_id = self.service.submit(self.configs[kind])
            self.open[job_id] = kind, Poller(self.service, job_id, pause_seconds=0.5)
        return self.ranks()

    def check_ended(self):
        for job_id, (kind, poller) in list(self.open.items()):
            job = self.service.job(job_id)
            if job["state"] == "paused":
                self.ask("POST", job_id, "/resume")
            elif job["state"] in ENDED:
                polled = poller.finish()
                if job["state"] == "cancelled":
                    assert set(polled) <= set(self.expected[kind]["curve"]), self.timeline(job_id)
                    assert len(set(polled)) == len(polled), self.timeline(job_id)
                    self.cancelled += 1
                else:
                    assert self.outcome(job_id) == self.expected[kind], self.timeline(job_id)
                    assert polled == self.expected[kind]["curve"], self.timeline(job_id)
                    self.assert_checkpoints_are_those_listed(job_id)
                    self.checked += 1
                self.service.call("DELETE", f"/v1/jobs/{job_id}")
                del self.open[job_id]

    def assert_checkpoints_are_those_listed(self, job_id):
        listed = self.service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"]
        stored = (self.site.storage / "jobs" / job_id / "checkpoints").iterdir()
        iterations = sorted(int(folder.name.partition("-")[0]) for folder in stored)
        assert iterations == [kept["iteration"] for kept in listed], self.timeline(job_id)

    def assert_nothing_is_left(self):
        """No process, no attempt's folder, and nothing in the storage that no job owns."""
        self.site.assert_idle()
        for folder in self.site.node_folders:
            assert not (left := list(folder.glob("attempts/*"))), left

        def unowned():
            jobs = self.site.storage.glob("jobs/*")
            gone = [j for j in jobs if not self.service.http.get(f"/v1/jobs/{j.name}").is_success]
            return [*gone, *self.site.storage.glob("incoming/*")]

        wait_until(lambda: not unowned(), 30, unowned)

    def ask(self, method, job_id, action="", **options):
        response = self.service.http.request(method, f"/v1/jobs/{job_id}{action}", **options)
        assert response.status_code in (200, 404, 409), response.text
        return response.is_success

    def send(self, device, key, number):
        process = self.site.process(device, key)
        return process is not None and (process.send_signal(number) or True)

    def last(self, least, most):
        time.sleep(self.random.uniform(least, most))

    def kill_rank(self, device):
        return self.send(device, "pid", signal.SIGKILL)

    def freeze_rank(self, device):
        return self.send(device, "pid", signal.SIGSTOP)

    def kill_actor(self, device):
        return self.send(device, "actor_pid", signal.SIGKILL)

    def freeze_actor(self, device):
        return self.send(device, "actor_pid", signal.SIGSTOP)

    def pause(self, device):
        return self.ask("POST", device["job"], "/pause")

    def cancel(self, device):
        return self.ask("POST", device["job"], "/cancel")

    def preempt(self, device):
        self.priority += 1
        other = self.random.choice([job_id for job_id in self.open if job_id != device["job"]])
        return self.ask("PATCH", other, json={"priority": self.priority})

    def fill_disk(self, _device):
        with filled(self.random.choice(self.site.disks)):
            self.last(0.2, 1.5)

    def lose_storage(self, _device):
        """An empty folder takes its place, as when a mount goes."""
        with covered(self.site.storage, self.some_machines(), "-t", "tmpfs", "tmpfs"):
            self.last(0.2, 1.5)

    def write_protect_storage(self, _device):
        with covered(self.site.storage, self.some_machines(), "-o", "bind,ro", self.site.storage):
            self.last(0.2, 1.5)

    def some_machines(self):
        tables = self.site.mount_tables()
        return self.random.sample(tables, self.random.randint(1, len(tables)))

    def slow_storage(self, device):
        """With a second fault while checkpoints are waiting to be stored."""
        self.site.slow_flag.touch()
        try:
            self.last(0.5, 2)
            self.random.choice([self.kill_rank, self.pause, self.preempt, self.cancel])(device)
            self.last(0, 1)
        finally:
            self.site.slow_flag.unlink()

    def freeze_service(self, device):
        """As a laptop's sleep does. It must cost a healthy job nothing."""
        job = self.service.job(device["job"])
        devices = self.service.devices(job["id"])
        processes = [self.site.process(d, key) for d in devices for key in ("pid", "actor_pid")]
        healthy = all(p and alive(p) and p.status() != psutil.STATUS_STOPPED for p in processes)
        if not (job["state"] == "running" and healthy):
            return False
        with frozen(self.site.processes()):
            self.last(22, 60)

        def is_over():
            now = self.service.job(job["id"])
            return (now["state"], now["attempt"]) != ("running", job["attempt"])

        self.wait(is_over)
        entries = [e for e in self.timeline(job["id"]) if e["attempt"] == job["attempt"]]
        harm = [e for e in entries if e["kind"] == "failure" or "was restarted" in e["reason"]]
        assert not harm, self.describe()

    def clean_tmp(self, device):
        """Ray's folder goes, and then a new device is needed."""
        shutil.rmtree((self.service.home / "ray").resolve(), ignore_errors=True)
        self.end_scheduler(lambda: self.kill_actor(device))

    def kill_scheduler(self, _device):
        self.end_scheduler(self.site.processes()[1].kill)

    def end_scheduler(self, how):
        processes = self.site.processes()[1:]
        how()
        self.wait_for_end(processes)
        wait_until(lambda: not self.service.http.get("/readyz").is_success)
        self.service.wait_ready()

    def kill_service(self, _device, number=signal.SIGKILL):
        processes = self.site.processes()
        self.site.restart_service(number)
        self.wait_for_end(processes)

    def stop_service(self, device):
        self.kill_service(device, signal.SIGTERM)

    def wait_for_end(self, processes):
        wait_until(lambda: not any(map(alive, processes)), 90, lambda: [*filter(alive, processes)])

    def kill_node(self, device, notice=False):
        if not (host := self.site.worker(device)):
            return False
        if notice:
            self.site.cluster.command_of(host).terminate()
            host.process.wait(90)
        self.site.restart(host, lambda: self.site.cluster.start_worker(host.name))
        self.site.cluster.wait_whole()

    def stop_node(self, device):
        return self.kill_node(device, notice=True)

    def clean_node_tmp(self, device):
        if not (host := self.site.worker(device)):
            return False
        self.site.cluster.remove_rays_folder(host)

    def unplug_node(self, device):
        if not (host := self.site.worker(device)):
            return False
        host.unplug()
        self.last(1, 15)
        host.plug_in()

    def freeze_node(self, device):
        if not (host := self.site.worker(device)):
            return False
        with frozen(self.site.cluster.processes_of(host)[1:]):
            self.last(1, 15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=200)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--cluster", action="store_true", help="a head and two nodes")
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="draw only these")
    options = parser.parse_args()
    weights = CHEAP | DISKS | SLOW | (SEVERAL_NODES if options.cluster else ONE_MACHINE)
    weights = {name: weights[name] for name in options.only or weights}
    began = time.monotonic()
    with own_site(options.cluster) as site:
        chaos = Chaos(site, options.seed)
        done = chaos.run(options.faults, weights, each_first=True)
        print(dict(done), flush=True)
        site.restart_service(signal.SIGTERM)  # Its start is when it clears what kills have left.
        if options.cluster:  # Nodes tidy up when they run a job.
            site.let_an_hour_pass()
            site.service.run(chaos.config(count=2, seed=0, pause=0))
        chaos.assert_nothing_is_left()
    print(f"{done.total()} faults in {time.monotonic() - began:.0f} s; ", end="")
    print(f"{chaos.checked} jobs ended as unbroken ones do, ", end="")
    print(f"and {chaos.cancelled} had logged the same until they were cancelled")


if __name__ == "__main__":
    main()
