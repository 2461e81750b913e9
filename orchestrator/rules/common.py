"""This module has moved."""

from orchestrator.events.descriptions import ROLE_NOUNS, task_name_of
from orchestrator.events.descriptions import task_name as task_name  # MOVED
from orchestrator.rules.tasks import holds_claim, is_within_timeout, require_may_begin_work
from orchestrator.rules.tasks import lease_lost as lease_lost  # MOVED
from orchestrator.rules.tasks import must_stop as must_stop  # MOVED
from orchestrator.rules.tasks import require_claim as require_claim  # MOVED
from orchestrator.rules.tasks import task_event as task_event  # MOVED

NOUNS = ROLE_NOUNS  # MOVED
name_of = task_name_of  # MOVED
holds = holds_claim  # MOVED
in_time = is_within_timeout  # MOVED
require_leave = require_may_begin_work  # MOVED
