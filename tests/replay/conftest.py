import uuid

import pytest

from matinee.replay.memory_store import MemoryStore
from matinee.replay.redis_store import RedisStore


@pytest.fixture
def redis_store(redis_url):
    store = RedisStore(redis_url, uuid.uuid4().hex)
    yield store
    store.delete()


@pytest.fixture(params=["memory", "redis"])
def store(request):
    return MemoryStore() if request.param == "memory" else request.getfixturevalue("redis_store")
