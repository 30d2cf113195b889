// The table. Only the rows in sight exist, so that its size does not matter.

import { byId, el, fill } from "dom";
import { change, link, read, selected, short } from "state";
import { isNumber, marks, settingText, statusText, tally, text } from "study";

const ROW_HEIGHT = 30;
const SPARE_ROWS = 10;
const box = byId("table");
let view = { list: [], columns: [] };
let active = 0;

function toggle(entry) {
  const ids = selected();
  const isChosen = entry.runs.every((row) => ids.has(short(row)));
  for (const row of entry.runs) ids[isChosen ? "delete" : "add"](short(row));
  change({ selected: [...ids].join(".") });
}

function heading(name, className = "") {
  const { sort } = read();
  const direction = sort === name ? "ascending" : sort === `-${name}` ? "descending" : "none";
  const next = { none: name, ascending: `-${name}`, descending: "" }[direction];
  const label = name + { none: "", ascending: " ↑", descending: " ↓" }[direction];
  const button = el("button", { "data-key": `sort ${name}`, onclick: () => change({ sort: next }) }, label);
  return el("th", { className, "aria-sort": direction }, button);
}

function cell(entry, { name, kind, numeric, digits }) {
  const std = entry.stds?.[name];
  const shown = kind === "setting" ? settingText(entry.cells[name]) : text(entry.cells[name], digits);
  const spread = std !== undefined && el("span", { className: "faint" }, std ? ` ± ${text(std, 2)}` : " (identical)");
  return el("td", { className: numeric ? "number" : "", title: String(entry.cells[name] ?? "") }, shown, spread);
}

function settingStatus({ runs, pooled, tier }) {
  const others = runs.filter((row) => !pooled.includes(row));
  return tier === 0 && others.length ? `${tally(pooled)}; left out: ${tally(others)}` : tally(runs);
}

function line(entry, index, ids) {
  const [first] = entry.pooled;
  const isChosen = entry.runs.every((row) => ids.has(short(row)));
  const choice = {
    type: "checkbox",
    checked: isChosen,
    tabIndex: -1,
    "aria-label": "Draw",
    onchange: () => toggle(entry),
  };
  const runs = entry.runs
    .slice(0, 3)
    .flatMap((row) => [el("a", { href: link({ run: row.id }), tabIndex: -1 }, short(row)), " "]);
  const isMixed = entry.runs.some((row) => row.status !== first.status || marks(row).length);
  return el(
    "tr",
    {
      className: isChosen ? "chosen" : "",
      tabIndex: index === active ? 0 : -1,
      "data-key": `row ${index}`,
      "aria-rowindex": index + 2,
    },
    el("td", {}, el("input", choice)),
    el("td", {}, runs, entry.runs.length > 3 && "…"),
    el("td", { className: isMixed ? "marked" : first.status }, entry.stds ? settingStatus(entry) : statusText(first)),
    view.columns.map((column) => cell(entry, column)),
  );
}

function draw() {
  if (box.parentElement.hidden) return; // It has no height or scroll position then.
  const { list, columns } = view;
  const count = Math.ceil(box.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
  const start = Math.max(0, Math.min(Math.floor(box.scrollTop / ROW_HEIGHT) - SPARE_ROWS, list.length - count));
  const end = Math.min(start + count, list.length);
  const gap = (rows) => rows > 0 && el("tr", { style: `height: ${rows * ROW_HEIGHT}px`, "aria-hidden": true });
  const ids = selected();
  active = Math.min(Math.max(active, start), Math.max(end - 1, 0));
  const clear = {
    type: "checkbox",
    checked: ids.size > 0,
    disabled: !ids.size,
    "aria-label": "Clear the selection",
    onchange: () => change({ selected: "" }),
  };
  const headings = columns.map(({ name, kind, numeric }) => heading(name, `${kind} ${numeric ? "number" : ""}`));
  const head = el("tr", {}, el("th", {}, el("input", clear)), el("th", {}, "run"), heading("status"), headings);
  const lines = list.slice(start, end).map((entry, offset) => line(entry, start + offset, ids));
  fill(
    box,
    el(
      "table",
      { "aria-rowcount": list.length + 1 },
      el("thead", {}, head),
      el("tbody", {}, gap(start), lines, gap(list.length - end)),
    ),
  );
}

export function showTable(list, columns) {
  const numeric = ({ name }) => list.some((entry) => isNumber(entry.cells[name]));
  view = { list, columns: columns.map((column) => ({ ...column, numeric: numeric(column) })) };
  box.hidden = !list.length;
  draw();
}

box.addEventListener("scroll", draw, { passive: true });
new ResizeObserver(draw).observe(box);
box.addEventListener("keydown", (event) => {
  if (event.target.tagName !== "TR") return;
  active = Number(event.target.dataset.key.split(" ")[1]);
  const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -Infinity, End: Infinity };
  if (event.key === " ") toggle(view.list[active]);
  else if (event.key === "Enter") location.hash = link({ run: view.list[active].pooled[0].id });
  else if (event.key in moves) {
    active = Math.min(Math.max(active + moves[event.key], 0), view.list.length - 1);
    const top = active * ROW_HEIGHT;
    box.scrollTop = Math.max(Math.min(box.scrollTop, top), top + 2 * ROW_HEIGHT - box.clientHeight);
    draw();
    box.querySelector(`[data-key="row ${active}"]`).focus({ preventScroll: true });
  } else return;
  event.preventDefault();
});
