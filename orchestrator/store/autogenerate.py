"""An Alembic plugin that keeps a user's `revision --autogenerate` from dropping our tables.

Alembic loads it by its entry point whenever it is imported, so this file imports next to nothing.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.runtime.plugins import Plugin

_PREFIX = "orchestrator_"


def setup(plugin: "Plugin") -> None:
    from alembic.util import DispatchPriority

    plugin.add_autogenerate_comparator(_hide_ours, "autogenerate", priority=DispatchPriority.FIRST)


def _hide_ours(context: "AutogenContext", _: object) -> Any:
    """Adds to the user's `include_name`. A table that the user's metadata declares is compared as ever."""
    from alembic.util import PriorityDispatchResult

    theirs, declared = context.run_name_filters, {table.name for table in context.sorted_tables}

    def is_included(name: str | None, type_: Any, parent_names: Any) -> bool:
        is_ours = type_ == "table" and str(name).startswith(_PREFIX) and name not in declared
        return not is_ours and theirs(name, type_, parent_names)

    # Our own history is compared with all of them.
    if not context.migration_context.version_table.startswith(_PREFIX):
        context.run_name_filters = is_included  # type: ignore[method-assign]
    return PriorityDispatchResult.CONTINUE
