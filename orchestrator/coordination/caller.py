from orchestrator.coordination.requester import MARKER_CODEC, FactsByKey, Requester, release_stem
from orchestrator.coordination.requester import AnswerCodec as AnswerCodec  # MOVED
from orchestrator.coordination.requester import Job as Job  # MOVED

Author = Requester  # MOVED
MARKER = MARKER_CODEC  # MOVED
Written = FactsByKey  # MOVED
release_of = release_stem  # MOVED
