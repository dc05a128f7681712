import anthropic
import ollama
import openai
import pytest

from iron_serve.server.access import Access
from iron_serve.server.guards import DEEPEST_BODY, MOST_BODY_BYTES, MOST_CONTAINERS


def post(server, **headers):
    return server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)


def test_case_26_foreign_pages_are_refused(server):
    origins = ["https://site.example", "null", "http://localhost.site.example", "http://127.0.0.1.site.example:80"]
    hosts = ["site.example", "localhost.site.example:8000", "site.example:localhost"]
    for headers in [{"Origin": origin} for origin in origins] + [{"Host": host} for host in hosts]:
        preflight = server.http.options("/v1/completions", headers=headers | {"Access-Control-Request-Method": "POST"})
        for response in post(server, **headers), preflight:
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
    assert server.model.steps == []


@pytest.mark.parametrize("place", ["localhost:3000", "127.0.0.1", "[::1]:8080"])
def test_case_26_loopback_passes(server, place):
    response = post(server, Origin=f"http://{place}", Host=place)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, f"http://{place}")


def test_others_need_a_setting(serve_scripted):
    server = serve_scripted(Access(("https://site.example",), ("box.example",)))
    response = post(server, Origin="https://site.example", Host="Box.example:80")
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://site.example")
    assert (
        post(server, Origin="https://other.example").status_code
        == post(server, Host="other.example").status_code
        == 403
    )


@pytest.mark.parametrize("announced", [True, False])
def test_a_huge_body_is_refused(server, announced):
    body = b" " * (MOST_BODY_BYTES + 1)
    response = server.http.post("/v1/completions", content=body if announced else iter([body]))
    assert (response.status_code, "48 MiB" in response.json()["error"]["message"]) == (413, True)


def test_the_servers_own_page_may_call_it_but_a_rebound_name_may_not(server):
    assert post(server, Host="192.0.2.7:8000", Origin="http://192.0.2.7:8000").status_code == 200
    assert post(server, Host="site.example:8000", Origin="http://site.example:8000").status_code == 403
    assert post(server, Host="192.0.2.7:8000", Origin="http://192.0.2.8").status_code == 403


def test_the_key_as_each_protocol_sends_it(serve_scripted):
    server, messages = serve_scripted(Access(key="s3cret")), [{"role": "user", "content": "hi"}]
    calls = {
        openai.AuthenticationError: lambda key: server.sdk.with_options(api_key=key).models.list(),
        anthropic.AuthenticationError: lambda key: anthropic.Anthropic(
            base_url=server.url, api_key=key
        ).messages.create(model="fake", messages=messages, max_tokens=1),
        ollama.ResponseError: lambda key: ollama.Client(server.url, headers={"Authorization": f"Bearer {key}"}).list(),
    }
    for refusal, call in calls.items():
        with pytest.raises(refusal, match="API key"):
            call("s3cre")
        call("s3cret")
    statuses = {
        path: server.http.get(path).status_code for path in ("/health", "/", "/metrics", "/page/about", "/openapi.json")
    }
    assert list(statuses.values()) == [200, 200, 401, 401, 401]
    page = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    assert server.http.options("/v1/completions", headers=page).status_code == 200
    assert "access-control-allow-origin" in post(server, **page).headers
    assert post(server, Host="box.example", Authorization="bearer s3cret").status_code == 200


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        ("[" * (DEEPEST_BODY - 1) + "]" * (DEEPEST_BODY - 1), 200),
        ("[" * DEEPEST_BODY + "]" * DEEPEST_BODY, 400),
        ('"\\"' + "[" * 999 + '\\\\"', 200),
        ("[" + "[]," * MOST_CONTAINERS + "0]", 413),
    ],
    ids=["deepest", "too deep", "brackets in a string", "too many"],
)
def test_limits_of_structure(server, extra, status):
    assert server.http.post("/v1/completions", content=f'{{"extra": {extra}, "prompt": "[a"}}').status_code == status


def test_huge_schemas_are_refused(server):
    schema = {"enum": ["x" * 1000] * 2200}
    for fields in (
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ):
        response = server.chat(**fields)
        assert (response.status_code, "2 MiB" in response.text) == (413, True)
