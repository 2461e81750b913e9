from orchestrator.store.heartbeats import RENEWAL_OF_TASK as RENEWAL_OF_TASK  # MOVED
from orchestrator.store.heartbeats import RENEWALS_PER_LEASE as RENEWALS_PER_LEASE  # MOVED
from orchestrator.store.heartbeats import renew_leases as renew_leases  # MOVED

renew = renew_leases  # MOVED
