"""Requests that schemathesis generates from our own OpenAPI schema."""

import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error

from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.support.servers import in_thread

briefly = settings(max_examples=15, suppress_health_check=list(HealthCheck))


def test_no_generated_request_causes_a_500(tiny_folders):
    statuses = []

    def send(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or nearly every one would stop at a 404
        statuses.append(case.call_and_validate(checks=[not_a_server_error]).status_code)

    with in_thread(lambda: load_service(Settings(str(tiny_folders["e2b"]), context=200))) as client:
        for operation in schemathesis.openapi.from_url(f"{client.url}/openapi.json").get_all_operations():
            for mode in schemathesis.GenerationMode:
                if mode.is_positive or operation.ok().body:
                    briefly(given(operation.ok().as_strategy(generation_mode=mode))(lambda case: send(case)))()
    assert min(statuses.count(200), statuses.count(400)) > 25
