"""Links behind a proxy that strips a prefix."""

import pytest

from tests.http.servers import TOKEN, Client, ok


@pytest.mark.parametrize("mount", [None, "/inner"])
def test_every_link_keeps_the_prefix(serve, app, behind_nginx, mount):
    root = behind_nginx(serve(app, mount=mount)).root
    with Client(root) as http, Client(root, None) as browser:
        made = [http.send_json("/tasks", name="t", id=name) for name in ("a", "b/1")]
        made.append(http.send_json("/runs/b%2F1/rerun", id="c"))
        assert [ok(http.get(each.url.join(each.headers["location"])))["id"] for each in made] == [
            "a",
            "b/1",
            "c",
        ]
        assert [page[0]["id"] for page in http.pages("/runs", limit=1)] == ["c", "b/1", "a"]
        assert [page[0]["version"] for page in http.pages("/runs/b%2F1/events", limit=1)] == [1, 2]
        described = http.get(f"{root}/openapi.json")
        assert described.url.join(described.json()["servers"][0]["url"]) == f"{root}/"
        assert not http.tool("list_sagas")[0]

        front = browser.get(f"{root}/sign-in", params={"token": TOKEN}, follow_redirects=True)
        assert (front.status_code, front.url) == (200, f"{root}/")
        assert [cookie.path for cookie in browser.cookies.jar] == ["/sagas"]
