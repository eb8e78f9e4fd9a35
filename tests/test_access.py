import httpx
import pytest

from tests.serving import Server, user

HELLO = {"messages": [user("Hi")], "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(hermes_model):
    flags = "--allow-origin", "http://app.test", "--served-model-name", "mine"
    with Server(
        hermes_model, *flags, key="first-key", env={"REINS_API_KEY": "first-key,second-key"}
    ) as running:
        yield running


def call(server, path, method="GET", body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.request(method, server.url + path, headers=headers, json=body, trust_env=False)


def test_every_route_but_health_needs_the_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [
        (method, path) for path, methods in paths.items() for method in methods if path != "/health"
    ]
    for method, path in [
        *routes,
        *(
            ("GET", p)
            for p in ("/docs", "/openapi.json", "/later", "/health/", "/health/%2e%2e/metrics")
        ),
    ]:
        for headers in (
            {},
            {"authorization": "Bearer first-ke"},
            {"x_api_key": "second-key2"},
            {"authorization": "first-key"},
        ):
            assert call(guarded, path, method, **headers).status_code == 401, path
    assert call(guarded, "/health").status_code == 200
    assert call(guarded, "/v1/models", x_api_key="second-key").json()["data"][0]["id"] == "mine"
    assert (
        call(guarded, "/v1/models", authorization="bearer first-key", host="gpu.test").status_code
        == 200
    )
    assert "first-key" not in guarded.log


def test_one_key_sees_nothing_of_anothers(guarded):
    stored = guarded.ok("/v1/responses", input="A private question.", max_output_tokens=1)
    other = {"x_api_key": "second-key"}
    assert call(guarded, f"/v1/responses/{stored['id']}", **other).status_code == 404
    assert (
        call(
            guarded,
            "/v1/responses",
            "POST",
            {"input": "a", "previous_response_id": stored["id"]},
            **other,
        ).status_code
        == 400
    )
    again = call(
        guarded,
        "/v1/responses",
        "POST",
        {"input": "A private question.", "max_output_tokens": 1},
        **other,
    )
    assert again.json()["usage"]["input_tokens_details"]["cached_tokens"] == 0


def test_an_allowed_origin_may_call(guarded):
    preflight = call(
        guarded,
        "/v1/chat/completions",
        "OPTIONS",
        origin="http://app.test",
        access_control_request_method="POST",
        access_control_request_headers="authorization",
    )
    assert preflight.headers["access-control-allow-origin"] == "http://app.test"
    statuses = [
        call(guarded, "/v1/models", origin=origin, x_api_key="first-key").status_code
        for origin in ("http://app.test", "http://evil.test")
    ]
    assert statuses == [200, 403]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://evil.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"host": "evil.test"}, 403),
        ({"host": "127.0.0.1.evil.test", "origin": "http://127.0.0.1.evil.test"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_web_pages_cannot_reach_a_loopback_server(server, headers, status):
    assert call(server, "/v1/chat/completions", "POST", HELLO, **headers).status_code == status
