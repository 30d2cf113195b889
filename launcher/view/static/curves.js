// Curves against the step: a line for each run, or a mean and a band for each setting.

import { el } from "dom";
import { colourBy, colouring, describe, isOn, literal, menu, plain, scaled, toggle } from "plot";
import { source } from "source";
import { change, link, short } from "state";
import { byName, isNumber, statusText } from "study";

const CURVES_AT_FIRST = 4;
const RUNS_AT_FIRST = 24;
const RUNS_PER_REQUEST = 40;
/** By line: its rows and its curves. A run that changes gets a new row, and so new curves. */
let kept = new Map();
let keptFor = "";
let resets = 0;

/** What the server and the report call the line of an entry's runs. They compute its mean and its band. */
const keyOf = ({ pooled }) =>
  pooled
    .map((row) => row.id)
    .sort()
    .join(".");
const curvesOf = (entry) => kept.get(keyOf(entry)).curves;

async function fetchCurves(list, names, span) {
  for (let start = 0, size = 0; start < list.length; start += size) {
    size = Math.ceil(RUNS_PER_REQUEST / list[start].pooled.length);
    const part = list.slice(start, start + size);
    const answers = await source.curves(part.map(keyOf), names, span);
    for (const entry of part) kept.set(keyOf(entry), { rows: entry.pooled, curves: byName(answers[keyOf(entry)]) });
  }
}

/** Fetches what `kept` lacks. A name has a curve, null if it was not sent, or text that says what cannot be read. */
async function load(list, wanted, span) {
  if (keptFor !== String(span)) [kept, keptFor, resets] = [new Map(), String(span), resets + Number(!span)];
  const problemsOf = (entry) => Object.values(curvesOf(entry)).filter((each) => typeof each === "string");
  const namesOf = (entry) => Object.keys(curvesOf(entry)).filter((name) => typeof curvesOf(entry)[name] !== "string");
  const isOld = (entry) =>
    entry.pooled.some((row) => row.status === "running" || !kept.get(keyOf(entry))?.rows.includes(row)) ||
    problemsOf(entry).length;
  await fetchCurves(list.filter(isOld), wanted ? [wanted] : [], span);
  const known = [...new Set(list.flatMap(namesOf))];
  const shown = known.includes(wanted) ? [wanted] : known.slice(0, CURVES_AT_FIRST);
  const lacking = list.filter((entry) => shown.some((name) => curvesOf(entry)[name] === null));
  await fetchCurves(lacking, shown, span);
  return { known, shown, problems: list.flatMap(problemsOf) };
}

/** An exponential moving average, without its pull towards 0 at the start. It begins anew where the steps do. */
function smoothed(curve, weight) {
  const { x, y, band } = curve.mean ?? curve;
  const smooth = (values) => {
    let [sum, total] = [0, 0];
    return values.map((value, at) => {
      if (x[at] < x[at - 1]) [sum, total] = [0, 0];
      if (value === null) return null;
      [sum, total] = [weight * sum + value, weight * total + 1];
      return sum / total;
    });
  };
  return { x, y: smooth(y), band: band && smooth(band) };
}

function traces(entry, raw, { colour, weight, names, isLog }) {
  const { x, y, band } = weight ? smoothed(raw, weight) : raw;
  const [first] = entry.pooled;
  const isFaint = first.superseded || !["done", "running"].includes(first.status);
  const count = raw.runs < entry.pooled.length ? `${raw.runs} of ${entry.pooled.length}` : raw.runs;
  const title = raw.runs ? `mean of ${count} runs` : short(first);
  const line = {
    x,
    y,
    mode: x.length < 3 ? "lines+markers" : "lines",
    opacity: isFaint ? 0.5 : 1,
    line: { color: colour, width: isFaint ? 1 : 1.7, dash: first.stale || first.superseded ? "dot" : "solid" },
    meta: link({ run: first.id }),
    text: `${title}, ${statusText(first)}<br>${describe(entry, names)}`,
    hovertemplate: "<b>%{y:.5g}</b> at step %{x}<br>%{data.text}<extra></extra>",
  };
  const quiet = { mode: "lines", hoverinfo: "skip" };
  const behind = weight ? [{ ...quiet, x: raw.x, y: raw.y, opacity: 0.18, line: { color: colour, width: 1 } }] : [];
  if (band)
    behind.push({
      ...quiet,
      ...outline(x, y, band, isLog),
      line: { width: 0 },
      fill: "toself",
      fillcolor: `${colour}28`,
    });
  return [...behind, line];
}

/** The band as a closed shape for each stretch between two gaps. */
function outline(x, y, band, isLog) {
  const stretches = [[]];
  for (const at of x.keys()) {
    if (y[at] === null || band[at] === null) stretches.push([]);
    else stretches.at(-1).push(at);
  }
  const low = (at) => Math.max(y[at] - band[at], isLog ? y[at] / 10 : -Infinity);
  const around = (there, back) => stretches.flatMap((each) => [...each.map(there), ...each.map(back).reverse(), null]);
  const step = (at) => x[at];
  return { x: around(step, step), y: around((at) => y[at] + band[at], low) };
}

function onZoom(event, isLog) {
  const ends = [event["xaxis.range[0]"], event["xaxis.range[1]"]];
  if (event["xaxis.autorange"]) change({ zoom: "" });
  else if (ends.every(isNumber))
    change({ zoom: ends.map((end) => (isLog ? 10 ** end : end).toPrecision(8)).join("_") });
}

/** One curve that has blown up would flatten the others, so it may leave the frame. */
function frameOf(lines) {
  const peaks = lines.map(({ y }) => y.reduce((most, value) => Math.max(most, Math.abs(value)), 0));
  const usual = [...peaks].sort((a, b) => a - b)[Math.floor((peaks.length - 1) / 2)];
  const calm = lines.filter((_, index) => peaks[index] <= 1000 * usual).flatMap(({ y }) => y.filter(isNumber));
  if (!usual || peaks.every((peak) => peak <= 1000 * usual)) return undefined;
  const [low, high] = [Math.min, Math.max].map((end) => calm.reduce((a, b) => end(a, b)));
  return [low - (high - low) / 20, high + (high - low) / 20];
}

export async function curves({ list, rows, names, state, isChosen, colours }) {
  const count = isChosen || state.all ? list.length : Math.max(Math.floor(RUNS_AT_FIRST / list[0].runs.length), 8);
  const first = list.slice(0, count);
  const drawn = first.flatMap((entry) =>
    source.hasLine(keyOf(entry)) ? [entry] : entry.pooled.map((row) => ({ ...entry, pooled: [row] })),
  );
  const zoom = state.zoom?.split("_").map(Number);
  const span = zoom?.length === 2 && zoom.every(Number.isFinite) ? zoom : undefined;
  const { known, shown, problems } = await load(drawn, state.curve, span);
  const by = colourBy(state.colour, rows, names);
  const colour = colours ?? colouring(rows, by);
  const [weight, logx, logy] = [Math.min(Number(state.smooth) || 0, 0.99), isOn(state.logx), isOn(state.logy)];
  const figures = shown.map((name) => {
    const all = drawn.flatMap((entry) => {
      const own = curvesOf(entry)[name];
      return own?.x ? traces(entry, own, { colour: colour.of(entry), weight, names, isLog: logy }) : [];
    });
    const lines = all.filter((trace) => trace.meta);
    const steps = logx ? lines.flatMap(({ x }) => x).filter((step) => step > 0) : [];
    const least = steps.reduce((a, b) => Math.min(a, b), 1);
    const range = span?.map((end) => (logx ? Math.log10(end > 0 ? end : least) : end));
    const frame = logy ? undefined : frameOf(lines);
    const layout = {
      xaxis: scaled("step", logx && span ? [...steps, ...span] : steps, logx, range ? { range } : { autorange: true }),
      yaxis: scaled(name, logy ? lines.flatMap(({ y }) => y) : [], logy, {
        uirevision: `${literal(name)} ${logy} ${resets}`,
        ...(frame && { range: frame }),
      }),
    };
    return { label: `${name} against the step`, traces: all, layout };
  });
  const hasOld = drawn.some(({ pooled: [row] }) => row.stale || row.superseded);
  const means = drawn.flatMap((entry) => shown.map((name) => ({ ...curvesOf(entry)[name], of: entry.pooled.length })));
  const notes = [
    hasOld && "A dotted line is stale or superseded.",
    means.some(({ band }) => band) && "A band is one standard deviation.",
    means.some(({ is_cut }) => is_cut) && "A mean ends with its shortest run.",
    means.some(({ runs, of }) => runs < of) && "Some means leave out a run that diverged or lacks the curve.",
    drawn.length > first.length && "A report has only the means over all seeds, so these seeds are drawn one by one.",
  ];
  const slider = {
    type: "range",
    min: 0,
    max: 0.98,
    step: 0.02,
    value: weight,
    "data-key": "smooth",
    onchange: (event) => change({ smooth: event.target.value }),
  };
  const more =
    count < list.length &&
    el(
      "span",
      {},
      `The first ${count} of ${list.length.toLocaleString("en")} rows. Select rows, or `,
      el("button", { onclick: () => change({ all: "1" }) }, "draw all"),
    );
  return {
    figures,
    problems,
    legend: [...(colour.legend ?? []), ...notes.filter(Boolean).map((note) => el("span", {}, note))],
    onZoom: (event) => onZoom(event, logx),
    nothing: "These runs have no curve yet. A job makes one with current_run().log, or by returning a vector.",
    controls: [
      menu(
        "Curve",
        "curve",
        [["", known.length > CURVES_AT_FIRST ? `the first ${CURVES_AT_FIRST}` : "all"], ...plain(known)],
        state.curve ?? "",
      ),
      menu("Colour", "colour", [...plain(names), ["-", "none"]], by ?? "-"),
      el("label", {}, "Smoothing", el("input", slider)),
      toggle("Log x", "logx", logx),
      toggle("Log y", "logy", logy),
      span && el("button", { onclick: () => change({ zoom: "" }) }, "Reset zoom"),
      more,
    ],
  };
}
