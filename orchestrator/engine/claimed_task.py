from orchestrator.scheduling.claim import Admission as Admission  # MOVED
from orchestrator.scheduling.claim import Claimant as Claimant  # MOVED
from orchestrator.scheduling.claim import ClaimedTask as ClaimedTask  # MOVED
