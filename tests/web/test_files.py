import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/playground/app.js", "text/javascript"),
        ("/playground/theme.css", "text/css"),
        ("/playground/icon.svg", "image/svg+xml"),
    ],
)
def test_files_come_with_their_type_and_a_strict_policy(server, path, media_type):
    response = server.http.get(path)
    assert response.status_code == server.http.head(path).status_code == 200
    assert response.headers["content-type"].split(";")[0] == media_type
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2F__init__.py", "%00.js"])
def test_any_other_name_is_not_found(server, name):
    assert server.http.get(f"/playground/{name}").status_code == 404
