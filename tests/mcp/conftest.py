from tests.http.conftest import _replayed_migration, holder, http, serve  # noqa: F401
