"""The tables, verdicts and plots of the page on choosing a policy."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks import publishing

Series = dict[str, list[float]]


def table(name: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (headers, *rows)]
    _fill(name, "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]]))


def pairs(series: Series, form: str) -> list[str]:
    """A cell for each point, with the series' figures side by side."""
    return [" / ".join(map(form.format, point)) for point in zip(*series.values(), strict=True)]


def verdict(name: str, what: str, found: float, most: float) -> bool:
    outcome = "met" if found <= most else "**missed**"
    _fill(name, f"{what} is {found:.3g}. The target, at most {most:g}, is {outcome}.")
    return found <= most


def verdicts(name: str, rows: Sequence[tuple[str, str, str, bool]]) -> bool:
    """Each row has what was measured, the figure, the target, and whether that is met."""
    cells = [[*row, "met" if met else "**missed**"] for *row, met in rows]
    table(name, ["measurement", "result", "target", ""], cells)
    return all(met for *_, met in rows)


def lines(
    name: str, panels: dict[str, tuple[Sequence[float], Series]], units: Sequence[str], *, log: bool = False
) -> None:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, (title, (xs, series)), unit in zip(
        figure.subplots(1, len(panels)), panels.items(), units, strict=True
    ):
        for (label, ys), marker in zip(series.items(), "os^", strict=False):
            axes.plot(xs, ys, marker=marker, markersize=4, label=label)
        if log:
            axes.set_xscale("log")
            axes.set_xticks(xs, [f"{x:,g}" for x in xs])
            axes.minorticks_off()
            axes.set_ylim(bottom=0)
        axes.set(xlabel=title, ylabel=unit)
    _save(name, figure)


def bars(name: str, groups: Sequence[str], panels: dict[str, Series], unit: str) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (title, series) in zip(
        figure.subplots(1, len(panels), sharex=True), panels.items(), strict=True
    ):
        for offset, (label, values) in enumerate(series.items()):
            places = [group + (offset - 1) * 0.27 for group in range(len(groups))]
            axes.barh(places, values, 0.27, label=label)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(groups)), groups)
        axes.invert_yaxis()
        axes.set(title=title, xlabel=unit)
    _save(name, figure)


def _save(name: str, figure: Figure) -> None:
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    publishing.save(name, figure)


def _fill(name: str, text: str) -> None:
    print(text, end="\n\n", flush=True)
    publishing.fill("operate/tuning.md", name, text)
