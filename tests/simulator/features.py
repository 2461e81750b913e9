"""The features that a seed may turn on, and how likely each is."""

# What code may do both inside and outside a checkpoint.
AGENT_WORK = ("stream", "spend", "ask")
STREAMS = ("output", "output", "notes")
OF_STEPS = (
    *("error", "permanent", "retry after", "slow", "step timeout", "skip", "escalate", "fallback", "pivot"),
    *("when", "each", "breaker", "key", "affinity", "tags", "remote", "failing undo", "busy undo"),
)
ACTS = (
    *("checkpoint", "transaction", "emit", "sleep", "signal", "children"),
    *("fact", "marker", "decision", "throttle", "read", "start", "send", "differ"),
    *AGENT_WORK,
)
OF_SYSTEM = ("run timeout", "hooks", "queue limits", "round robin", "trigger", "schedule", "two versions")
OF_CLIENTS = (
    *("cancel", "resolve", "lone task", "pause queue", "stop worker", "guest", "session"),
    *("compact", "rebuild", "verify", "follow", "view", "inspect"),
)
FAILURES = ("error", "permanent", "retry after", "slow")
# Most rules are about what follows from the first of these. The last take much time, and bear on few rules.
WEIGHTS = dict.fromkeys(("error", "permanent", "slow", "cancel", "resolve", "children", "compact"), 2)
WEIGHTS |= dict.fromkeys(
    (
        "view",
        "inspect",
        "follow",
        "verify",
        "rebuild",
        "schedule",
        "throttle",
        "lone task",
        "start",
        "differ",
    ),
    0.4,
)
# Half of the seeds dwell on one of these. By chance alone, their features would seldom all meet in one run.
THEMES = (
    (
        *("children", "pivot", "permanent", "retry after", "resolve"),
        *("cancel", "run timeout", "skip", "escalate"),
    ),
    (
        *("children", "slow", "step timeout", "permanent", "cancel"),
        *("compact", "fallback", "failing undo", "resolve"),
    ),
    (
        *("slow", "step timeout", "each", "skip", "fallback"),
        *("permanent", "compact", "checkpoint", "remote", "hooks"),
    ),
    (
        *("children", "busy undo", "failing undo", "hooks", "escalate"),
        *("permanent", "signal", "resolve", "compact"),
    ),
    (
        *("pivot", "permanent", "retry after", "run timeout", "when"),
        *("each", "children", "breaker"),
    ),
    (
        *("signal", "fact", "decision", "sleep", "run timeout"),
        *("cancel", "escalate", "resolve", "step timeout"),
    ),
    (
        *("queue limits", "round robin", "key", "affinity", "each"),
        *("breaker", "error", "retry after", "stop worker"),
    ),
    (
        *("read", "checkpoint", "sleep", "fact", "marker", "start"),
        *("send", "differ", "error", "retry after", "cancel"),
    ),
    (
        *("checkpoint", "transaction", "slow", "step timeout", "error"),
        *("cancel", "busy undo", "marker", "skip", "compact"),
    ),
    (
        *("stream", "checkpoint", "ask", "error", "retry after", "slow"),
        *("step timeout", "each", "skip", "cancel", "compact"),
    ),
    (
        *("spend", "checkpoint", "children", "error", "slow", "step timeout"),
        *("sleep", "busy undo", "compact", "resolve"),
    ),
    ("ask", "decision", "hooks", "checkpoint", "cancel", "resolve", "escalate", "busy undo"),
)

# The rest is for the seeds whose sagas are workflows, or graphs whose steps call steps.
OPERATIONS = (
    *("start", "scope", "commit", "branches", "sleep", "signal", "read"),
    *("children", "labels", "publish", "entity", "differ", "checkpoint", "consensus"),
    *AGENT_WORK,
)
OF_FUNCTIONS = (
    *("error", "permanent", "retry after", "slow", "step timeout", "skip", "escalate", "fallback", "pivot"),
    *("failing undo", "busy undo", "nested", "graph", "async", "raise", "continue", "debounce", "breaker"),
    *OPERATIONS,
    *("run timeout", "hooks", "queue limits", "round robin", "cancel", "resolve", "stop worker", "guest"),
    *("compact", "rebuild", "verify", "follow", "inspect"),
)
WEIGHTS |= dict.fromkeys(("start", "scope", "raise", "nested", "branches", "async", "commit"), 2) | {
    "graph": 0.6,
    "consensus": 0.4,
}
THEMES_OF_FUNCTIONS = (
    ("start", "scope", "commit", "nested", "raise", "permanent", "cancel", "slow"),
    ("async", "branches", "scope", "signal", "sleep", "permanent", "raise", "read"),
    ("entity", "raise", "permanent", "cancel", "slow", "async", "resolve", "compact"),
    ("continue", "signal", "start", "slow", "step timeout", "children", "labels", "publish", "compact"),
    ("continue", "slow", "step timeout", "scope", "nested", "cancel", "inspect", "verify", "compact"),
    ("pivot", "scope", "commit", "start", "permanent", "raise", "resolve", "nested", "children"),
    ("graph", "nested", "scope", "start", "error", "permanent", "fallback", "skip", "retry after", "cancel"),
    ("graph", "scope", "children", "commit", "async", "branches", "resolve"),
    ("differ", "read", "async", "branches", "publish", "sleep", "checkpoint", "resolve"),
    ("slow", "step timeout", "start", "scope", "raise", "busy undo", "failing undo", "compact", "hooks"),
    ("stream", "checkpoint", "async", "branches", "ask", "nested", "error", "slow", "continue", "cancel"),
    ("spend", "checkpoint", "children", "continue", "nested", "slow", "step timeout", "async", "compact"),
    ("ask", "hooks", "async", "branches", "checkpoint", "consensus", "spend", "cancel", "resolve"),
)
