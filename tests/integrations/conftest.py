import asyncio

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine


@pytest.fixture
def engine_on():
    """Makes a user's engine on a driver, which is named as in a URL."""
    engines = []

    def make(driver, url, **settings):
        url = make_url(url)
        url = url.set(drivername=f"{url.get_backend_name()}+{driver}")
        create = create_async_engine if url.get_dialect().is_async else create_engine
        engines.append(create(url, **settings))
        return engines[-1]

    yield make
    for engine in engines:
        asyncio.run(engine.dispose()) if isinstance(engine, AsyncEngine) else engine.dispose()


@pytest.fixture
def empty(postgres):
    return postgres.url(postgres.new_database())
