"""A constraint on a reply is honoured or refused, on every route."""

import pytest

ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"]
each_route = pytest.mark.parametrize("path", ROUTES)
SCHEMA = {"const": {"n": 1}}


def post(server, path, script, **fields):
    request = server.dictate(script)
    if path == "/v1/completions":
        request = {"prompt": server.ok("/tokenize", **request)["tokens"]}
    elif path == "/v1/responses":
        request = {"input": request["messages"]}
    return server.post(path, **request, **fields, max_tokens=60)


def content(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    if "choices" in reply:
        choice = reply["choices"][0]
        return choice.get("message", {}).get("content", choice.get("text"))
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@each_route
@pytest.mark.parametrize(
    ("fields", "script", "expected"),
    [
        ({"guided_json": SCHEMA}, '{"m":2} and', '{"n":1}'),
        ({"guided_json": '{"const": {"n": 1}}'}, '{"m":2} and', '{"n":1}'),
        ({"json_schema": SCHEMA}, '{"m":2} and', '{"n":1}'),
        ({"structured_outputs": {"json": SCHEMA}}, '{"m":2} and', '{"n":1}'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            '{"m":2} and',
            '{"n":1}',
        ),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, '{"m":2} and', '{"n":1}'),
        ({"guided_regex": r"\d{2}-\d"}, "12+345", "12-3"),
        ({"structured_outputs": {"regex": "^a|bc$"}}, "bx", "bc"),
        ({"guided_choice": ["yes", "no"]}, "nay", "no"),
        ({"structured_outputs": {"choice": ['say "no"']}}, "nay", 'say "no"'),
    ],
)
def test_what_maps_onto_a_schema_is_honoured(server, path, fields, script, expected):
    # Whitespace is barred, since a model that is refused has no reason to prefer anything else.
    blanks = {server.scripted.token(blank): -50 for blank in "\t\r\n "}
    assert content(post(server, path, script, logit_bias=blanks, **fields)) == expected


@each_route
def test_stop_token_ids(server, path):
    assert (
        content(post(server, path, "one;two", stop_token_ids=[server.scripted.token(";")])) == "one"
    )
    assert post(server, path, "one", stop_token_ids=[10**6]).status_code == 400


@each_route
@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "a"'},
        {"guided_grammar": 'start: "a"'},
        {"structured_outputs": {"grammar": 'root ::= "a"'}},
        {"bad_words": ["a"]},
        {"guided_regex": "(?=a)"},
        {"guided_json": {"type": "array", "uniqueItems": True}},
        {"guided_json": SCHEMA, "guided_choice": ["a"]},
    ],
)
def test_the_rest_is_a_400_that_names_it(server, path, fields):
    response = post(server, path, "a", **fields)
    assert response.status_code == 400
    assert all(field in response.json()["error"]["message"] for field in fields)


def test_a_thought_may_come_before_a_choice(server):
    said = server.say("<think>Hm.</think>\n\nyes!", guided_choice=["yes", "no"])
    assert (said.reasoning, said.content) == ("Hm.", "yes")
