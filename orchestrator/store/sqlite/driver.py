from orchestrator.store.sqlite.connection import WAL_BYTES as WAL_BYTES  # MOVED
from orchestrator.store.sqlite.health import check_version as check_version  # MOVED

judge_library = check_version  # MOVED
