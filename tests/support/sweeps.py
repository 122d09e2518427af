"""A sweep on the served API, with the test playing the scheduler and each trial's job."""

from tests.support.api import CONFIG
from tests.support.events import Logged
from trainshed_core.at import Operation
from trainshed_service.sweeps.reconciler import Reconciler

RATE = "optimizer.learning_rate"
JOB = CONFIG | {
    "data": CONFIG["data"] | {"validation_fraction": 0.2},
    "optimizer": {"type": "adam"},
    "evaluators": [{"type": "accuracy"}],
}
UPDATES_AN_EPOCH = 10


def grid(*rates, **settings):
    """The `sweep` key of a grid over learning rates, judged by accuracy."""
    parameters = {RATE: {"values": list(rates)}}
    return {"metric": "accuracy", "sampler": "grid", "parameters": parameters} | settings


def validate(job, epoch, accuracy, best=False):
    """Have a running job log one validation, and take a checkpoint of it."""
    iteration = (epoch + 1) * UPDATES_AN_EPOCH - 1
    validation = Operation.TRAINING_VALIDATION
    job.log([Logged(iteration, accuracy, name="accuracy", operation=validation, epoch=epoch)])
    job.checkpoint(iteration, best=best, metrics={"accuracy": accuracy}, epoch=epoch)


class PlayedSweep:
    def __init__(self, api, sweep, **job):
        self.api = api
        config = job if "script" in job else JOB | job
        response = api.http.post("/v1/sweeps", json=config | {"sweep": sweep})
        assert response.status_code == 201, response.text
        self.id = response.json()["id"]
        self.path = f"/v1/sweeps/{self.id}"
        self.restart()

    def restart(self):
        """Go on with a reconciler that knows nothing but the rows."""
        self.reconciler = Reconciler(self.api.backend)

    def reconcile(self):
        self.reconciler.reconcile([self.id])
        return self

    def get(self):
        return self.api.http.get(self.path).json()

    def trials(self, **query):
        return self.api.http.get(f"{self.path}/trials", params=query).json()["trials"]

    def states(self):
        return [trial["state"] for trial in self.trials()]

    def start(self, number):
        return self.api.start(self.trials()[number]["job"])

    def play(self, play_trial):
        """Call `play_trial(job, parameters)` for each trial in turn, until none is queued."""
        while queued := self.reconcile().trials(state="queued", limit=1):
            play_trial(self.api.start(queued[0]["job"]), queued[0]["parameters"])
        return self.reconcile().get()

    def score(self, accuracy_of):
        """Play each trial as one epoch that ends with `accuracy_of(parameters)`."""

        def play_trial(job, parameters):
            validate(job, 0, accuracy_of(parameters))
            job.finish()

        return self.play(play_trial)

    def stop_reason(self, job):
        """What the scheduler would tell the job to stop with, if anything."""
        [row] = self.api.store.attempts.open_jobs([job.id])
        return row.stop_reason
