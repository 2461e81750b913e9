"""An import's checks must never refuse a real backup, whatever faults its log has been through."""

from functools import partial
from hashlib import sha256
from pathlib import Path

from orchestrator.events.envelope import Record
from orchestrator.events.export_lines import ascii_line, line_of
from orchestrator.maintenance import export_file
from orchestrator.maintenance.export_file import ExportReader
from orchestrator.maintenance.import_checks import ExportChecker
from tests.fuzz.harness import SEEDS
from tests.simulator.campaign import simulator


def vetted(rows, archive):
    header, records = (
        export_file.Header(created_at="", run=None, views=[]),
        sorted(rows, key=lambda row: row[1:3]),
    )
    check = export_file.checksum_of_control_line(header, 0)
    lines = [ascii_line(header.model_dump() | {"check": check})]
    for record in map(Record._make, records):
        lines.append(line_of(record, check := export_file.checksum_of_event(record, check)))
    files = [export_file.FileLine.of("archive", sha256(content).hexdigest(), content) for content in archive]
    for frame in (*files, export_file.Trailer(events=len(rows), files=len(files))):
        check = export_file.checksum_of_control_line(frame, check)
        lines.append(ascii_line(frame.model_dump() | {"check": check}))
    Path("export.jsonl").write_bytes(b"".join(lines))
    (checker := ExportChecker(ExportReader(partial(Path("export.jsonl").open, "rb"), "The export"))).run()
    return checker.first, checker.files


def test_simulated_logs_pass_in_mid_storm_and_at_the_end():
    with simulator() as evidence_of:
        found = [evidence_of(seed) for seed in range(SEEDS * 5)]

    for evidence in found:
        listed = "".join(row[8] for row in evidence.rows if row[3] == "ArchiveWritten")
        archive = [content for content in evidence.archive if sha256(content).hexdigest() in listed]
        assert vetted(evidence.rows, archive) == (1, len(archive))
        for commit in evidence.commits[len(evidence.commits) // 4 :: len(evidence.commits) // 4 + 1]:
            assert vetted([row for row in evidence.tape if row[0] <= commit.last], []) == (1, 0)
