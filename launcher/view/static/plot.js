// What all charts share: plotly.js, the theme, colours, axes and controls.

import { byId, el, fill } from "dom";
import { change } from "state";
import { distinct, isNumber, settingText } from "study";

const HUES = [
  "#3b7de9",
  "#ef7d1a",
  "#21a366",
  "#df4a5f",
  "#9467d6",
  "#14a9bd",
  "#c79a13",
  "#d662b8",
  "#8a6e55",
  "#7d8794",
];
export const SHADES = ["#6a3fb5", "#3b6fd4", "#1a9fae", "#3fb865", "#e0b414"];
export const dark = matchMedia("(prefers-color-scheme: dark)");
export const theme = () =>
  dark.matches
    ? { ink: "#e4e7ec", line: "#323743", card: "#1d2027" }
    : { ink: "#1b1f27", line: "#e1e4ea", card: "#ffffff" };
export const GREY = "#8b93a1";
const DOUBLE_CLICK_MILLISECONDS = 300;
/** A click opens a run, unless it turns out to be half of a double click. */
let opening;
const loaded = new Promise((resolve) => (window.Plotly ? resolve() : byId("plotly").addEventListener("load", resolve)));

/** plotly.js reads tags and `%{...}` in its text. */
export const literal = (value) =>
  String(value).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");
export const describe = (entry, names) =>
  names
    .filter((name) => name in entry.cells)
    .map((name) => literal(`${name}: ${settingText(entry.cells[name])}`))
    .join("<br>");

export function shade(fraction) {
  const place = Math.min(Math.max(fraction, 0), 1) * (SHADES.length - 1);
  const index = Math.min(Math.floor(place), SHADES.length - 2);
  const channel = (hex, at) => Number.parseInt(hex.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map(
    (at) => channel(SHADES[index], at) * (index + 1 - place) + channel(SHADES[index + 1], at) * (place - index),
  );
  return `#${mixed.map((value) => Math.round(value).toString(16).padStart(2, "0")).join("")}`;
}

/** A colour for each value of an hparam, and the legend that explains them. */
export function colouring(rows, name) {
  const values = name ? distinct(rows, name) : [undefined];
  const isShaded = values.length > HUES.length || (values.length > 3 && values.every(isNumber));
  const colours = new Map(
    values.map((value, index) => [value, isShaded ? shade(index / (values.length - 1)) : HUES[index]]),
  );
  const named =
    values.length > 12 ? [0, 1, 2, 3, 4].map((part) => values[Math.round((part * (values.length - 1)) / 4)]) : values;
  const keys = named.map((value) =>
    el("span", {}, el("i", { style: `background: ${colours.get(value)}` }), settingText(value, 3)),
  );
  return {
    of: (entry) => colours.get(name ? entry.cells[name] : undefined),
    legend: name ? [el("b", {}, name), ...keys] : [],
  };
}

/** Whether positive values would crowd the low end of a linear axis. */
export function wantsLog(values) {
  const numbers = values.filter(isNumber).sort((a, b) => a - b);
  const [low, middle, high] = [numbers[0], numbers[Math.floor((numbers.length - 1) / 2)], numbers.at(-1)];
  return low > 0 && high > 20 * low && middle - low < (high - low) / 5;
}

export function axis(title, more = {}) {
  const { line } = theme();
  const log =
    more.type === "log" ? { dtick: more.decades > 2.5 ? Math.ceil(more.decades / 8) : "D2", tickformat: "~g" } : {};
  return {
    title: { text: literal(title), standoff: 6 },
    gridcolor: line,
    linecolor: line,
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    minexponent: 5,
    ...log,
    ...more,
  };
}

export function scaled(title, values, isLog, more = {}) {
  const positive = values.filter((value) => value > 0);
  const decades = Math.log10(
    positive.reduce((a, b) => Math.max(a, b), 0) / positive.reduce((a, b) => Math.min(a, b), Infinity),
  );
  return axis(title, { type: isLog ? "log" : "linear", decades, ...more });
}

/** Draws each figure in `parent`, in the elements that it has already, so that a zoom outlasts an update. */
export async function drawAll(parent, figures, onZoom) {
  await loaded;
  const plots = [...parent.querySelectorAll(".plot")];
  for (const spare of plots.splice(figures.length)) window.Plotly.purge(spare);
  if (plots.length !== figures.length || parent.children.length !== figures.length) {
    while (plots.length < figures.length) plots.push(el("div", { className: "plot", role: "img" }));
    fill(parent, plots);
  }
  const { ink, card, line } = theme();
  const clear = "rgba(0,0,0,0)";
  const base = {
    paper_bgcolor: clear,
    plot_bgcolor: clear,
    font: { color: ink, family: "system-ui, sans-serif" },
    showlegend: false,
    datarevision: performance.now(), // Otherwise a drawing that changes nothing loses its automatic ranges.
    uirevision: onZoom ? undefined : location.hash,
    hovermode: "closest",
    margin: { l: 10, r: 16, t: 24, b: 10 },
    hoverlabel: { bgcolor: card, bordercolor: line, font: { color: ink }, align: "left" },
    modebar: { bgcolor: clear, color: GREY, activecolor: ink },
  };
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]],
    doubleClick: "autosize",
    doubleClickDelay: DOUBLE_CLICK_MILLISECONDS,
  };
  for (const [index, { label, traces, layout }] of figures.entries()) {
    const plot = plots[index];
    plot.ariaLabel = label;
    await window.Plotly.react(plot, traces, { ...base, width: plot.clientWidth, ...layout }, config);
    for (const name of ["plotly_click", "plotly_doubleclick", "plotly_relayout"]) plot.removeAllListeners(name);
    plot.on("plotly_click", ({ points: [point], event }) => {
      const address = point.data.meta ?? point.customdata;
      clearTimeout(opening);
      if (address && event.detail < 2)
        opening = setTimeout(() => Object.assign(location, { hash: address }), DOUBLE_CLICK_MILLISECONDS);
    });
    plot.on("plotly_doubleclick", () => clearTimeout(opening));
    if (onZoom) plot.on("plotly_relayout", onZoom);
  }
}

export function menu(label, key, options, chosen) {
  const items = options.map(([value, name]) => el("option", { value, selected: value === chosen }, name));
  return el(
    "label",
    {},
    label,
    el("select", { "data-key": key, onchange: (event) => change({ [key]: event.target.value }) }, items),
  );
}

export const plain = (names) => names.map((name) => [name, name]);

/** "0" turns off what is on by itself. */
export function toggle(label, key, checked) {
  const onchange = (event) => change({ [key]: event.target.checked ? "1" : "0" });
  return el("label", {}, el("input", { type: "checkbox", checked, "data-key": key, onchange }), label);
}

export const isOn = (setting, otherwise = false) => (setting ? setting === "1" : otherwise);
/** An hparam with few values makes the clearest colours. */
export const colourBy = (wanted, rows, names) =>
  wanted === "-"
    ? undefined
    : pick(wanted, [
        ...names.filter((name) => name !== "seed" && distinct(rows, name).length <= HUES.length),
        ...names,
      ]);
export const pick = (wanted, options) => (options.includes(wanted) ? wanted : options[0]);
