"""How the outcomes of verify, rebuild, compact, export and import look on a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.cli.display.parts import word
from orchestrator.cli.terminal import text
from orchestrator.maintenance.compact import Compaction
from orchestrator.maintenance.export import Export
from orchestrator.maintenance.import_ import Import
from orchestrator.maintenance.projection_check import Fault
from orchestrator.maintenance.rebuild import Rebuild
from orchestrator.maintenance.verify import Verification
from orchestrator.text import counted


def verification(found: Verification, *, compared: bool, with_files: bool) -> RenderableType:
    if not found.ok:
        return Group(
            text(f"The record is not whole: {counted(found.fault_count, 'fault')}."), *_faults(found)
        )
    seen = f"{counted(found.events, 'event')} in {counted(found.streams, 'stream')}"
    seen += f" and {counted(found.files, 'file')}" if found.files else ""
    lines = [
        word("ok") + text(f": {seen}. All is whole, and the projections agree."),
        *([text(f"The files were read from {' and '.join(found.folders)}.")] if found.folders else []),
        *([] if with_files else [text("The archive and the artifacts were not checked.")]),
        *([text("The log still has all that the given digest saw.")] if compared else []),
        text("Keep this digest elsewhere, and give it to a later verify as --digest:"),
    ]
    return Group(*lines)


def rebuild(done: Rebuild) -> RenderableType:
    said = f"Replayed {counted(done.events, 'event')} in {counted(done.streams, 'stream')}. "
    said += (
        f"Made the rows of {counted(done.repaired, 'stream')} again."
        if done.repaired
        else "No stream's rows were wrong."
    )
    if done.removed:
        said += f" Removed the rows of {counted(done.removed, 'stream')} that the log does not have."
    if done.fault_count:
        said += f" Left {counted(done.fault_count, 'damaged stream')} alone:"
    return Group(text(said), *(text(f"changed: {each}") for each in done.changes), *_faults(done))


def compaction(done: Compaction) -> RenderableType:
    said = f"Compacted {counted(done.runs, 'run')}: "
    said += f"{counted(done.events, 'event')} went to {counted(done.files, 'file')} in {done.archive}."
    spared = [text(f"Spared {counted(count, 'run')}: {reason}.") for reason, count in done.spared.items()]
    nothing = (
        "No run was compacted." if spared else "No run to compact ended that long ago. See --older-than."
    )
    return Group(text(said if done.runs else nothing), *spared)


def export(done: Export, file: str) -> Text:
    files = f", and {counted(done.files, 'file')} of archived events or large results," if done.files else ""
    return text(f"Wrote {counted(done.events, 'event')}{files} to {file}.")


def import_(done: Import, database: str) -> Text:
    if done.present and not done.events:
        return text(f"Nothing was new: {database} has all of its {counted(done.present, 'event')}.")
    said = f"Imported {counted(done.events, 'event')} and {counted(done.files, 'file')} into {database}."
    if done.folders:
        said += f" Every worker must reach the files, in {' and '.join(done.folders)}."
    if done.present:
        said += f" It had {counted(done.present, 'more event')} already."
    if done.views:
        said += f" These views will read the log here from its start: {', '.join(done.views)}."
    return text(said)


def _faults(found: Verification | Rebuild) -> list[Text]:
    faults: list[Fault] = found.faults
    more = (
        [text(f"... and {found.fault_count - len(faults):,} more.")]
        if found.fault_count > len(faults)
        else []
    )
    return [*(word("fault") + text(f": {each.detail}") for each in faults), *more]
