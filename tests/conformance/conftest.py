import pytest


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def backend(request):
    return request.param
