from orchestrator.store.artifacts import KEY as KEY  # MOVED
from orchestrator.store.artifacts import TRACE as TRACE  # MOVED
from orchestrator.store.artifacts import is_hash as is_hash  # MOVED
from orchestrator.store.artifacts import named_by as named_by  # MOVED
from orchestrator.store.artifacts import names_in as names_in  # MOVED
from orchestrator.store.artifacts import reference as reference  # MOVED
