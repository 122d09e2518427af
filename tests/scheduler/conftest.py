from tests.support.fake_ray import fake_ray, start_scheduler

__all__ = ["fake_ray", "start_scheduler"]
