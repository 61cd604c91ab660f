"""A study's findings as JSON, a table and a plot, each beside the published figures."""

import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from retrace.files import atomic_path, write_text
from retrace.training.recipes import RECIPES

Row = dict[str, Any]
TITLES = {"paper": "the paper's protocol", "camera": "camera only"}
LEGEND = """Success, with its 95% interval and the number of routes. The published figures are from
Habitat for the paper's protocol, and from the authors' robot for camera only, where reaching the
last node counted wherever the robot stood; "ended" counts that way too. Only rankings compare.
Each ranking is tested on the same routes, pooled, with one training run for each row. A verdict
in brackets is on an order that the paper does not give under that protocol."""


def write_report(findings: dict[str, Any], question: str, out: Path) -> dict[str, Any]:
    """Return the findings, with the paths of what was written."""
    table, plot, data = (out / f"{findings['study']}.{kind}" for kind in ("md", "png", "json"))
    title = f"{findings['study']} ({findings['size']} size): {question}"
    rows = findings["rows"]
    parts = f"# {title}", _table(rows), LEGEND, _rankings(findings["rankings"], rows)
    write_text(table, "\n\n".join([*parts, _departures(findings["recipe"]), _notes(rows)]) + "\n")
    write_text(data, json.dumps({"format_version": 1} | findings, indent=1))
    _draw(rows, title, plot)
    return findings | {"table": str(table), "plot": str(plot)}


def _table(rows: list[Row]) -> str:
    head, places = ["Row", "Suite"], _each(rows, "place")
    for title in TITLES.values():
        head += [f"{title.capitalize()}, {place}" for place in places] + ["Published"]
    lines: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for row in rows:
        low, high = row["intervals"]["success"]
        cell = f"{row['success']:.2f} ({low:.2f} to {high:.2f}) of {row['routes']}"
        if (protocol := row["protocol"]) == "paper":
            cell += f"; SPL {row['spl']:.2f}"
        else:
            cell += f"; ended {row['success'] + row['false_arrival']:.2f}"
        line = lines.setdefault((row["name"], row["suite"]), {})
        line[protocol, row["place"]] = cell
        line[protocol, ""] = "" if row["published"] is None else f"{row['published']:.2f}"
    columns = list(itertools.product(TITLES, [*places, ""]))
    keys = (
        key for key in itertools.product(_each(rows, "name"), _each(rows, "suite")) if key in lines
    )
    cells = [[*key, *(lines[key].get(column, "no route") for column in columns)] for key in keys]
    return _markdown(head, cells)


def _rankings(rankings: list[Row], rows: list[Row]) -> str:
    names, lines = {row["arm"]: row["name"] for row in rows}, dict[str, list[str]]()
    for each in rankings:
        verdict = "{verdict}: {wins} routes to {losses}, p = {p_value:.2g}".format(**each)
        ranking = f"{names[each['better']]} over {names[each['worse']]}"
        lines.setdefault(ranking, []).append(verdict if each["in_paper"] else f"({verdict})")
    head = ["Ranking", *(title.capitalize() for title in TITLES.values()), "Camera only, ended"]
    return _markdown(head, [[ranking, *verdicts] for ranking, verdicts in lines.items()])


def _departures(recipe: Row) -> str:
    paper = RECIPES["paper"].lasting()
    changed = [f"{name} = {recipe[name]}" for name in paper if recipe[name] != paper[name]]
    return f"Changes to the recipe `paper`: {', '.join(changed) or 'none'}."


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
