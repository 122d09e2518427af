from unittest import SkipTest

import jsonschema_rs
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.api import CONFIG, TOKEN
from tests.support.events import Logged
from trainshed_core.at import At, Frame
from trainshed_service.api import examples

EXAMPLES = 4
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.fixture(scope="module")
def document(api):
    return api.http.get("/openapi.json").json()


def fits(document, name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
    return jsonschema_rs.is_valid(schema, value)


def test_the_document_is_valid_and_every_answer_is_typed(document):
    schemathesis.openapi.from_dict(document).validate()
    for path, operations in document["paths"].items():
        for operation in operations.values():
            assert operation["description"]
            for status, response in operation["responses"].items():
                contents = response.get("content", {}).values()
                assert bool(contents) == (status not in ("204", "304")), (path, status)
                for content in contents:
                    assert content["schema"].keys() & {"$ref", "type", "anyOf"}, (path, status)


def test_the_examples_fit_their_schemas(document):
    for name, example in examples.ANSWERS.items():
        assert fits(document, name, example), name
    bodies = {"JobConfig": examples.CONFIGS, "JobChange": examples.CHANGES}
    for name, samples in (bodies | {"TicketRequest": examples.TICKETS}).items():
        assert all(fits(document, name, sample) for sample in samples.values()), name


def test_the_configs_schema_stands_alone_for_editors(stranger):
    validator = jsonschema_rs.validator_for(stranger.get("/v1/schema").json())
    assert all(validator.is_valid(config) for config in examples.CONFIGS.values())
    assert not validator.is_valid(CONFIG | {"epoch": 1})
    assert not validator.is_valid(CONFIG | {"data": {"type": "npz", "trian": "a"}})
    assert not validator.is_valid({"epochs": 1})


def eventful_job(api):
    job = api.start()
    job.log_losses([1.0, float("nan"), float("inf")])
    job.log([Logged(2, name="epoch_loss", frame=Frame("micro_batch", 1, Frame("outer", 0)))])
    job.print("a line")
    job.progress(2, total=10, eta_seconds=3)
    job.checkpoint(2, best=True, metrics={"loss": float("nan")})
    job.artifact("predictions.csv", b"1")
    job.fail(rank=0, at=At(), traceback="Traceback")
    return job


@pytest.fixture(scope="module")
def generated(document):
    """Made-up calls, valid and not. Both databases get the same, since making them is slow."""
    cases = []
    for result in schemathesis.openapi.from_dict(document).get_all_operations():
        for mode in schemathesis.GenerationMode:

            @settings(
                max_examples=EXAMPLES,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(result.ok().as_strategy(mode))
            def collect(case):
                cases.append(case)

            try:
                collect()
            except (Unsatisfiable, SkipTest):
                assert mode == schemathesis.GenerationMode.NEGATIVE  # Some calls cannot be wrong.
    return cases


def test_no_call_gets_a_500_or_an_answer_outside_the_document(each_api, generated):
    each_api.call_on_loop(each_api.backend.changes.close)  # So that no long poll waits.
    job, succeeded = eventful_job(each_api), set()
    with requests.Session() as session:
        session.trust_env = False
        for index, case in enumerate(generated):
            if "job_id" in case.path_parameters and index % 4:
                case.path_parameters["job_id"] = job.id
            response = case.call_and_validate(
                each_api.url, session, {"Authorization": f"Bearer {TOKEN}"}, checks=CHECKS
            )
            if response.status_code < 300:
                succeeded.add(case.operation.label)
            if response.status_code == 204:
                job = eventful_job(each_api)
    assert len(succeeded) >= 15, "too few calls got past the checks of their input"
