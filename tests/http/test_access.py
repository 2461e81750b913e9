"""Tokens, scopes, sessions and hosts."""

import re
from pathlib import Path

import pytest

from orchestrator import Conflict, InvalidInput, NotFound, console
from tests.http.conftest import both
from tests.http.servers import TOKEN, Client, ok, problem

OPEN = {"GET /healthz", "HEAD /healthz", "GET /sign-in", "POST /sign-in", "GET /sign-in/{name}"}
OPEN |= {f"{method} /api/v1/stream-links/{{secret}}" for method in ("GET", "OPTIONS")}
# Written out here, so that a route cannot change its scope unnoticed. Any other GET is for `read` alone.
ALSO_FOR_WORK = (
    r"GET (/openapi.json|/api/v1/(runs/\{id\}(/result|/brief|/published.*|/streams/.*)?|"
    r"entities/\{entity\}/\{key\}|(fact|marker|decision|artifact).*|peers))"
)
FOR_WORK = r"POST /api/v1/(claims.*|markers.*|decisions/\{id\}/(ballots|proposals|bids|decline))"
FOR_BOTH = r"(POST|PUT) /api/v1/(runs|run-batches|tasks|entities.*|fact.*|votes|consensuses|auctions)"


def passes(route):
    if route == "GET /openapi.json":
        return {"read", "work", "signal", "operate"}
    if route == "POST /mcp":
        return {"work", "signal", "operate"}
    if route.endswith(("/signals", "/answer")):
        return {"signal", "operate"}
    if re.fullmatch(ALSO_FOR_WORK, route) or route.endswith("/stream-links"):
        return {"read", "work"}
    if route == "POST /sign-out" or (route.startswith("GET") and route != "GET /api/v1/export"):
        return {"read"}
    if re.fullmatch(FOR_WORK, route):
        return {"work"}
    return {"work", "operate"} if re.fullmatch(FOR_BOTH, route) else {"operate"}


def test_every_route_but_health_sign_in_and_links_refuses_a_missing_token_and_a_wrong_scope(http, app):
    tokens = {scope: app.tokens.create(scope, [scope]) for scope in ("read", "work", "signal", "operate")}
    routes = {f"{method} {each.path_format}" for each in http.api.routes for method in each.methods}
    assert len(routes) > 60 and routes > OPEN

    with Client(http.root, None) as client:

        def status(route, token):
            method, path = re.sub(r"\{\w+\}", "x", route).split()
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return client.request(method, http.root + path, headers=headers).status_code

        for route in routes - OPEN:
            assert (status(route, None), status(route, tokens["read"][:-4] + "AAAA")) == (401, 401), route
            assert {scope for scope in tokens if status(route, tokens[scope]) != 403} == passes(route), route
        assert ok(client.get(f"{http.root}/healthz")) == {"status": "ok"}
        assert client.head(f"{http.root}/healthz").status_code == 200
        problem(client.get(f"{http.root}/sign-in/main.js"), 404, "not_found")
        problem(client.get("/runs", params={"token": TOKEN}), 401, "unauthorized")


@both
def test_a_token_is_stored_hashed_names_the_actor_and_can_be_revoked(http, make_app, sql):
    app = make_app()
    secret = app.tokens.create("Zoë's bot", ["work"])
    with Client(http.root, secret) as bot:
        bot.do("/tasks", name="t", id="r")
        bot.do(f"/claims/{bot.do('/claims', worker='admin')['id']}/complete")
        assert {each.actor for each in app.get("r").events()} == {"Zoë's bot"}
        assert secret[4:40] not in str(sql("SELECT data FROM orchestrator_events"))
        with pytest.raises(Conflict, match="Zoë"):
            app.tokens.create("Zoë's bot", ["read"])
        app.tokens.revoke("Zoë's bot")
        problem(bot.post("/claims"), 401, "unauthorized", "revoked")
        app.tokens.create("Zoë's bot", ["work"])
        problem(bot.post("/claims"), 401, "unauthorized")
    assert [(each.name, each.scopes) for each in app.tokens.list()] == [("Zoë's bot", ["work"])]
    assert app.verify().ok


def test_a_bad_token_is_not_made(app):
    for name, scopes, phrase in (
        ("a", [], "one scope"),
        ("a", ["admin"], "operate"),
        (" ", ["read"], "blank"),
    ):
        with pytest.raises(InvalidInput, match=phrase):
            app.tokens.create(name, scopes)
    with pytest.raises(NotFound, match="'a'"):
        app.tokens.revoke("a")


@both
def test_a_session_needs_its_csrf_token_and_ends_with_its_token(http, app, sql):
    secret = app.tokens.create("ana", ["read", "operate"])
    with Client(http.root, None) as browser:
        signed = browser.get(f"{http.root}/sign-in", params={"token": secret})
        cookie = signed.headers["set-cookie"]
        assert (signed.status_code, "HttpOnly" in cookie, "SameSite=lax" in cookie) == (303, True, True)
        [value] = browser.cookies.values()
        assert secret not in cookie and value not in str(sql("SELECT * FROM orchestrator_sign_ins"))
        csrf = {"X-CSRF-Token": browser.read(f"{http.root}/console/data/session")["csrf"]}

        for headers in (
            {},
            {"X-CSRF-Token": "guess"},
            csrf | {"Sec-Fetch-Site": "same-site"},
            csrf | {"Origin": "http://127.0.0.1:1"},
        ):
            problem(browser.post("/queues/default/pause", headers=headers), 403, "cross_site")
        assert ok(browser.post("/queues/default/pause", headers=csrf))["paused"]
        assert app.events()[-1].actor == "ana"
        app.tokens.revoke("ana")
        app.tokens.create("ana", ["read"])
        problem(browser.get("/runs"), 401, "unauthorized", "Sign in again")


def test_a_session_ends_on_signing_out_and_in_time(http, sql):
    with Client(http.root, None) as browser:
        for end in ("sign-out", "time"):
            browser.post(f"{http.root}/sign-in", data={"token": f" {TOKEN}\n"})
            csrf = {"X-CSRF-Token": browser.read(f"{http.root}/console/data/session")["csrf"]}
            kept = {"Cookie": "; ".join(map("=".join, browser.cookies.items()))}
            if end == "time":
                sql("UPDATE orchestrator_sign_ins SET until_us = until_us - 12 * 3600 * 1000000")
            else:
                ok(browser.post(f"{http.root}/sign-out", headers=csrf))
            problem(browser.get("/runs", headers=kept), 401, "unauthorized")


def test_signing_in_is_refused_in_words(http, app):
    agent = app.tokens.create("<i>bot</i>", ["work"])
    wrong, weak = (http.post(f"{http.root}/sign-in", data={"token": each}) for each in ("x", agent))

    assert (wrong.status_code, weak.status_code, http.cookies) == (401, 403, {})
    assert "&lt;i&gt;bot" in weak.text and "<i>" not in weak.text
    foreign = http.post(
        f"{http.root}/sign-in", data={"token": TOKEN}, headers={"Sec-Fetch-Site": "cross-site"}
    )
    problem(foreign, 403, "cross_site")


def test_only_known_hosts_are_answered(serve, app):
    http = serve(app, hosts=["Sagas.example.com"])

    for host in ("localhost:1", "[::1]:8000", "192.0.2.7", "sagas.example.com:443"):
        ok(http.get("/runs", headers={"Host": host}))
    for host in ("other.example", "localhost.other.example", "sagas.example.com@other.example"):
        problem(http.get("/runs", headers={"Host": host}), 400, "unknown_host", "--allow-host")
    ok(http.get(f"{http.root}/healthz", headers={"Host": "other.example"}))


def test_the_console_has_a_strict_policy_and_needs_no_other_site(http):
    for path in ("/", "/sign-in", "/console/static/main.js", "/api/v1/runs", "/nowhere"):
        headers = http.get(http.root + path).headers
        policy = headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and headers["x-content-type-options"] == "nosniff"
    files = list((Path(console.__file__).parent / "static").iterdir())
    addresses = {
        found for each in files for found in re.findall(r"https?://[\w./]+", each.read_text("utf-8"))
    }
    assert addresses == {"http://www.w3.org/2000/svg"}
