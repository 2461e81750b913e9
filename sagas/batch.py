"""Collect a file of invoices of any length, a page at a time, with a few payments under way at once.

The next payment starts as soon as any one ends, whether that one was paid or not.

    orchestrator run sagas/batch.py batch --input '{"path": "sagas/invoices.jsonl"}' --id january
    orchestrator result january
"""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from orchestrator import Call, Context, Orchestrator, Permanent, step, workflow
from sagas.back_office import back_office, charge

# The window empties only after this many pages, when the run continues as new.
PAGES_PER_HISTORY = 5


class Invoice(BaseModel):
    account: str
    cents: int = Field(gt=0)


class Tally(BaseModel):
    paid: int = 0
    unpaid_lines: list[int] = []


class Batch(BaseModel):
    path: Path
    page_size: int = Field(default=100, gt=0, le=1_000)
    window: int = Field(default=3, gt=0)
    # How far the batch has got.
    offset: int = 0
    lines_read: int = 0
    tally: Tally = Tally()


class Page(BaseModel):
    # A line that is not an invoice gives None.
    invoices: list[Invoice | None]
    next_offset: int


@step
def read_page(ctx: Context, path: Path, offset: int, size: int) -> Page:
    if not path.is_file():
        raise Permanent(f"{path} is not a file")
    with path.open("rb") as file:
        file.seek(offset)
        lines = [line for _ in range(size) if (line := file.readline())]
        return Page(invoices=[parse(line) for line in lines], next_offset=file.tell())


def parse(line: bytes) -> Invoice | None:
    try:
        return Invoice.model_validate_json(line)
    except ValidationError:
        return None


@workflow
def batch(ctx: Context, job: Batch) -> Tally:
    # The number of the line that each running call is for.
    running: dict[Call[None], int] = {}

    def wait_until_at_most(count: int) -> None:
        while len(running) > count:
            ended = ctx.select(*running)
            line = running.pop(ended.source)
            if ended.failed:
                job.tally.unpaid_lines.append(line)
            else:
                job.tally.paid += 1

    for _ in range(PAGES_PER_HISTORY):
        page = read_page(ctx, job.path, job.offset, job.page_size)
        for invoice in page.invoices:
            job.lines_read += 1
            if invoice is None:
                job.tally.unpaid_lines.append(job.lines_read)
                continue
            wait_until_at_most(job.window - 1)
            running[charge.start(ctx, invoice.account, invoice.cents)] = job.lines_read
        job.offset = page.next_offset
        # A cancel refunds only the payments that end after this.
        ctx.commit()
        ctx.publish("lines read", job.lines_read)
        if is_last := len(page.invoices) < job.page_size:
            break
    wait_until_at_most(0)
    if not is_last:
        ctx.continue_as_new(job)
    job.tally.unpaid_lines.sort()
    return job.tally


app = Orchestrator(sagas=[batch], lifespan=back_office)
