"""This module defines the index that finds runs by two labels at once, or by a label and the saga.

A SQL trigger on the labels' table writes the index, so the index also covers runs that an older release
starts during a deploy. An entry only names a candidate run, which a search must still check: long labels are
truncated, and a run with many labels has a single entry that stands for all its pairs.
"""

from collections.abc import Mapping
from itertools import combinations

# The pairs grow with the square of the labels. A run with more labels has only the entry `UNPAIRED`.
MAX_PAIRED = 8
UNPAIRED = "", ""
# Two terms then fit in an entry of PostgreSQL's index, at four bytes a character.
_TERM_CHARS = 300


def terms(saga: str | None, labels: Mapping[str, str]) -> list[str]:
    """Returns a run's labels as "key=value" texts, sorted as the index of label pairs sorts them.

    The saga's name counts as a label with an empty key.
    """
    named = labels if saga is None else {"": saga, **labels}
    return [f"{key}={named[key]}"[:_TERM_CHARS] for key in sorted(named)]


def pairs(saga: str, labels: Mapping[str, str]) -> set[tuple[str, str]]:
    """Returns the entries that a run with this saga and these labels has in the index of label pairs."""
    return {UNPAIRED} if len(labels) > MAX_PAIRED else set(combinations(terms(saga, labels), 2))


def trigger(dialect: str) -> list[str]:
    """Returns the SQL that creates the trigger which fills the index of label pairs.

    The trigger pairs each new label of a run with that run's labels that sort before it.
    """
    is_sqlite = dialect == "sqlite"
    of_run = "FROM orchestrator_runs WHERE origin = NEW.origin"
    each = "json_each({})" if is_sqlite else "json_each_text(CAST({} AS json))"
    labels = each.format(f"(SELECT labels {of_run})")
    insert = f"""
        INSERT INTO orchestrator_label_pairs (one, other, origin, stream)
        SELECT CASE WHEN paired THEN substr(term, 1, {_TERM_CHARS}) ELSE '' END,
            CASE WHEN paired THEN substr(NEW.key || '=' || NEW.value, 1, {_TERM_CHARS}) ELSE '' END,
            NEW.origin, NEW.stream
        FROM (SELECT count(*) <= {MAX_PAIRED} AS paired FROM {labels}) AS run, (
            SELECT '=' || saga AS term {of_run}
            UNION ALL SELECT key || '=' || value FROM {labels} WHERE key < NEW.key
        ) AS earlier
        WHERE paired OR substr(term, 1, 1) = '=' ON CONFLICT DO NOTHING;
    """
    create = "CREATE TRIGGER orchestrator_labels_pair AFTER INSERT ON orchestrator_labels FOR EACH ROW"
    if is_sqlite:
        return [f"{create} BEGIN {insert} END"]
    return [
        "CREATE OR REPLACE FUNCTION orchestrator_pair() RETURNS trigger LANGUAGE plpgsql "
        # The schema may have been renamed. The function's own setting restores the caller's path at its end.
        "SET search_path = '' SET enable_seqscan = off SET jit = off AS $$ BEGIN "
        f"PERFORM set_config('search_path', quote_ident(TG_TABLE_SCHEMA), true); {insert} "
        "RETURN NULL; END $$",
        f"{create} EXECUTE FUNCTION orchestrator_pair()",
    ]
