"""All the stores of one database."""

from trainshed_service.store.attempts import AttemptStore
from trainshed_service.store.checkpoints import CheckpointStore
from trainshed_service.store.database import Database
from trainshed_service.store.events.axes import AxisStore
from trainshed_service.store.events.history import HistoryStore
from trainshed_service.store.events.store import EventStore
from trainshed_service.store.files import FileStore
from trainshed_service.store.jobs import JobStore
from trainshed_service.store.leftovers import LeftoverStore
from trainshed_service.store.logs import LogStore
from trainshed_service.store.media import MediaStore
from trainshed_service.store.provenance import ProvenanceStore
from trainshed_service.store.run_time import RunTimeStore
from trainshed_service.store.sweeps import SweepStore
from trainshed_service.store.timeline import TimelineStore
from trainshed_service.store.tokens import TokenStore
from trainshed_service.store.trials import TrialStore
from trainshed_service.store.uploads import UploadStore
from trainshed_service.store.users import UserStore
from trainshed_service.store.webhooks import WebhookStore


class Store:
    """Every method blocks, is one transaction, and may be called from any thread."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.jobs = JobStore(database)
        self.attempts = AttemptStore(database)
        self.run_time = RunTimeStore(database)
        self.sweeps = SweepStore(database)
        self.trials = TrialStore(database)
        self.timeline = TimelineStore(database)
        self.checkpoints = CheckpointStore(database)
        self.uploads = UploadStore(database)
        self.provenance = ProvenanceStore(database)
        self.leftovers = LeftoverStore(database)
        self.files = FileStore(database)
        self.events = EventStore(database)
        self.history = HistoryStore(database)
        self.axes = AxisStore(database)
        self.logs = LogStore(database)
        self.media = MediaStore(database)
        self.tokens = TokenStore(database)
        self.users = UserStore(database, self.tokens)
        self.webhooks = WebhookStore(database)
