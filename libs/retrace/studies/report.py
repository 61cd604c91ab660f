"""A study's findings as JSON, a table and a plot, each beside the published figures."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from retrace.files import atomic_path, write_text

Row = dict[str, Any]
TITLES = {"paper": "the paper's protocol", "camera": "camera only"}
LEGEND = """Success, with its 95% interval and the number of routes. The published figures are from
Habitat for the paper's protocol, and from the authors' robot for camera only, where reaching the
last node counted wherever the robot stood; "ended" counts that way too. Only rankings compare.
Each ranking is tested on the same routes, pooled, with one training run for each row."""


def write_report(findings: dict[str, Any], question: str, out: Path) -> dict[str, Any]:
    """Return the findings, with the paths of what was written."""
    table, plot, data = (out / f"{findings['study']}.{kind}" for kind in ("md", "png", "json"))
    title = f"{findings['study']} ({findings['size']} size): {question}"
    parts = f"# {title}", _table(findings["rows"]), LEGEND, _rankings(findings["rankings"])
    write_text(table, "\n\n".join([*parts, _notes(findings["rows"])]) + "\n")
    write_text(data, json.dumps({"format_version": 1} | findings, indent=1))
    _draw(findings["rows"], title, plot)
    return findings | {"table": str(table), "plot": str(plot)}


def _table(rows: list[Row]) -> str:
    head = ["Row", "Suite"]
    for title in TITLES.values():
        head += [f"{title.capitalize()}, {place}" for place in _each(rows, "place")] + ["Published"]
    lines: dict[tuple[str, str], list[str]] = {}
    for row in rows:  # They come by protocol, and then by place.
        low, high = row["intervals"]["success"]
        cell = f"{row['success']:.2f} ({low:.2f} to {high:.2f}) of {row['routes']}"
        if row["protocol"] == "paper":
            cell += f"; SPL {row['spl']:.2f}"
        else:
            cell += f"; ended {row['success'] + row['false_arrival']:.2f}"
        line = lines.setdefault((row["name"], row["suite"]), [])
        line.append(cell)
        if row["place"] == rows[-1]["place"]:
            line.append("" if row["published"] is None else f"{row['published']:.2f}")
    return _markdown(head, [[*labels, *cells] for labels, cells in lines.items()])


def _rankings(rankings: list[Row]) -> str:
    lines: dict[str, list[str]] = {}
    for each in rankings:
        verdict = "{verdict}: {wins} routes to {losses}, p = {p_value:.2g}".format(**each)
        lines.setdefault("{better} over {worse}".format(**each), []).append(verdict)
    head = ["Ranking", *(title.capitalize() for title in TITLES.values())]
    return _markdown(head, [[ranking, *verdicts] for ranking, verdicts in lines.items()])


def _notes(rows: list[Row]) -> str:
    notes = {row["name"]: row["notes"] for row in rows if row["notes"]}
    return "\n".join(f"- {name}: {'; '.join(texts)}." for name, texts in notes.items())


def _markdown(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])


def _each(rows: list[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))


def _draw(rows: list[Row], title: str, path: Path) -> None:
    names, suites, places = (_each(rows, key) for key in ("name", "suite", "place"))
    figure = Figure((10, 1.2 + len(suites) * (0.6 + 0.4 * len(names))), layout="constrained")
    grid = figure.subplots(len(suites), len(TITLES), sharex=True, sharey=True, squeeze=False)
    marks = {}
    for row in rows:
        axes = grid[suites.index(row["suite"]), list(TITLES).index(row["protocol"])]
        axes.set_title(f"{row['suite']}: {TITLES[row['protocol']]}", fontsize=10)
        line, place = names.index(row["name"]), places.index(row["place"])
        y = line + 0.2 * place - 0.2
        axes.plot(row["intervals"]["success"], (y, y), color=f"C{place}", alpha=0.5)
        (marks[row["place"]],) = axes.plot(row["success"], y, "o", color=f"C{place}")
        if row["published"] is not None:
            (marks["published"],) = axes.plot(row["published"], line + 0.2, "D", color="0.4")
    stand_ins = {r["name"] for r in rows if r["name"] != names[-1] and r["notes"]}
    labels = [name + " *" * (name in stand_ins) for name in names]
    grid[0, 0].set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5))
    grid[0, 0].set_yticks(range(len(names)), labels)
    figure.legend(marks.values(), marks.keys(), loc="outside right center")
    figure.suptitle(title)
    figure.supxlabel("Success, with 95% intervals. * Not as in the paper: see the table.", size=10)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
