from orchestrator.coordination.requester import Requester as Author  # noqa  # MOVED
from orchestrator.coordination.requester import AnswerCodec as AnswerCodec  # noqa  # MOVED
from orchestrator.coordination.requester import Job as Job  # noqa  # MOVED
from orchestrator.coordination.requester import MARKER_CODEC as MARKER  # noqa  # MOVED
from orchestrator.coordination.requester import FactsByKey as Written  # noqa  # MOVED
from orchestrator.coordination.requester import release_stem as release_of  # noqa  # MOVED
