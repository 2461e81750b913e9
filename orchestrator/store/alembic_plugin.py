"""This Alembic plugin keeps a user's `revision --autogenerate` from dropping the orchestrator's tables.

Alembic loads it by its entry point whenever it is imported, so this file imports next to nothing.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.runtime.plugins import Plugin

_PREFIX = "orchestrator_"


def setup(plugin: "Plugin") -> None:
    from alembic.util import DispatchPriority

    plugin.add_autogenerate_comparator(_hide_our_tables, "autogenerate", priority=DispatchPriority.FIRST)


def _hide_our_tables(context: "AutogenContext", _: object) -> Any:
    """Hides the orchestrator's tables from Alembic's autogenerate, unless the user's metadata has them.

    The user's own `include_name` filter still applies.
    """
    from alembic.util import PriorityDispatchResult

    users_filter, declared = context.run_name_filters, {table.name for table in context.sorted_tables}

    def is_included(name: str | None, type_: Any, parent_names: Any) -> bool:
        is_ours = type_ == "table" and str(name).startswith(_PREFIX) and name not in declared
        return not is_ours and users_filter(name, type_, parent_names)

    # When the orchestrator's own migrations are generated, its tables must stay visible.
    if not context.migration_context.version_table.startswith(_PREFIX):
        context.run_name_filters = is_included  # type: ignore[method-assign]
    return PriorityDispatchResult.CONTINUE
