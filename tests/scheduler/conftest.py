from tests.support.fake_ray import fake_ray, start_scheduler
from tests.support.nodes import anyio_backend, api

__all__ = ["anyio_backend", "api", "fake_ray", "start_scheduler"]
