// The page of one run, and that of two side by side.

import { curves } from "curves";
import { el } from "dom";
import { source } from "source";
import { link, short } from "state";
import { entries, statusText, text } from "study";

const COLOURS = ["#3b7de9", "#ef7d1a"];
const card = (title, content, className = "") => el("section", { className }, el("h2", {}, title), content);
const runLink = (row) => el("a", { href: link({ run: row.id, compare: "" }) }, short(row));
const back = () => el("a", { href: link({ run: "", compare: "" }), "data-key": "back" }, "← All runs");

function figuresOf(rows, names) {
  const colours = { of: (entry) => COLOURS[rows.indexOf(entry.runs[0])] };
  return curves({ list: entries(rows), rows, names, state: {}, isChosen: true, colours });
}

/** A report without `--full` has only a run's line of the table. */
function fromCells(row, study) {
  const lines = (wanted) =>
    study.columns
      .filter(({ kind, name }) => wanted(kind) && name in row.cells)
      .map(({ name }) => `${name}  ${text(row.cells[name], 9)}`)
      .join("\n");
  const sections = [
    ["Configuration", lines((kind) => kind === "setting")],
    ["Results", lines((kind) => kind !== "setting")],
  ];
  return { sections: sections.filter(([, content]) => content), images: [] };
}

async function one(row, study, plots) {
  const { sections, images, more_images: more } = source.isBrief ? fromCells(row, study) : await source.run(row.id);
  const isUrgent = ([title]) =>
    title === "Error" || (title.startsWith("End of") && ["failed", "killed"].includes(row.status));
  const asCard = ([title, lines]) =>
    card(
      title,
      el("pre", { tabIndex: 0, "data-key": title, className: title === "Error" ? "error" : "" }, lines),
      title === "Error" || title.startsWith("End of") ? "wide" : "",
    );
  const parent = study.rows.get(row.parent);
  const children = [...study.rows.values()].filter((other) => other.parent === row.id).slice(0, 8);
  const pictures = images.map(({ name, url }) =>
    el("figure", {}, el("img", { src: url, alt: name }), el("figcaption", {}, name)),
  );
  return [
    el(
      "nav",
      { className: "wide" },
      back(),
      el("h2", {}, `Run ${row.id}`),
      el("span", { className: row.status }, statusText(row)),
      row.parent && el("span", {}, "built on ", parent ? runLink(parent) : row.parent),
      children.length > 0 && ["children:", ...children.map(runLink)],
    ),
    ...sections.filter(isUrgent).map(asCard),
    plots,
    (images.length > 0 || more > 0) &&
      card(
        "Images",
        [...pictures, more > 0 && el("p", { className: "faint" }, `And ${more} more in its folder.`)],
        "wide",
      ),
    ...sections.filter((section) => !isUrgent(section)).map(asCard),
  ];
}

async function two(rows, study, plots) {
  const line = (name, values) =>
    el(
      "tr",
      { className: values[0] === values[1] ? "" : "differs" },
      el("th", { scope: "row" }, name),
      values.map((value) => el("td", {}, text(value, 9))),
    );
  const table = (lines) =>
    el(
      "table",
      {},
      el(
        "tr",
        {},
        el("td"),
        rows.map((row, index) => el("th", { style: `box-shadow: inset 0 -3px ${COLOURS[index]}` }, runLink(row))),
      ),
      lines,
    );
  const lines = (wanted) =>
    study.columns
      .filter(({ kind, name }) => wanted(kind) && rows.some((row) => name in row.cells))
      .map(({ name }) =>
        line(
          name,
          rows.map((row) => row.cells[name]),
        ),
      );
  const diff = source.isBrief || rows[0].code === rows[1].code ? [] : await source.diff(...rows);
  const marked = diff.map((each) =>
    el("div", { className: { "  +": "added", "  -": "removed", "  @": "faint" }[each.slice(0, 3)] ?? "" }, each),
  );
  return [
    el("nav", { className: "wide" }, back(), el("h2", {}, `${short(rows[0])} and ${short(rows[1])}`)),
    card("Configuration", table(lines((kind) => kind === "setting"))),
    card("Results", table([line("status", rows.map(statusText)), ...lines((kind) => kind !== "setting")])),
    plots,
    !source.isBrief &&
      card(
        "Source",
        diff.length ? el("pre", { tabIndex: 0, "data-key": "source" }, marked) : "The two runs have the same code.",
        "wide",
      ),
  ];
}

export const charts = el("div", { className: "charts" });

export async function detail(ids, study, names) {
  const rows = ids.map((id) => study.rows.get(id));
  const failure = (message) => ({
    parts: [el("nav", { className: "wide" }, back()), card("This cannot be shown", message, "wide")],
    figures: [],
  });
  if (!rows.every(Boolean)) return failure("The study has no such run.");
  try {
    const { figures } = await figuresOf(rows, names);
    const plots = figures.length > 0 && card("Curves", charts, "wide");
    return { parts: await (rows.length === 1 ? one(rows[0], study, plots) : two(rows, study, plots)), figures };
  } catch (error) {
    return failure(error.message);
  }
}
