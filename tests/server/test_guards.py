import pytest

from iron_serve.server.guards import MOST_BODY_BYTES, Access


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
    assert (response.status_code, "16 MiB" in response.json()["error"]["message"]) == (413, True)
