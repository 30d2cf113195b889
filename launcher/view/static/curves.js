// Curves against the step: a line for each run, or a mean and a band for each setting.

import { el } from "dom";
import { colourBy, colouring, describe, isOn, literal, menu, plain, scaled, toggle } from "plot";
import { source } from "source";
import { change, link, short } from "state";
import { byName, isNumber, spread, statusText } from "study";

const CURVES_AT_FIRST = 4;
const RUNS_AT_FIRST = 24;
const RUNS_PER_REQUEST = 40;
/** By row. A run that changes gets a new row, and so new curves. */
let kept = new WeakMap();
let keptFor = "";
let resets = 0;

async function fetchCurves(rows, names, span) {
  for (let start = 0; start < rows.length; start += RUNS_PER_REQUEST) {
    const part = rows.slice(start, start + RUNS_PER_REQUEST);
    const ids = part.map((row) => row.id);
    const answers = await source.curves(ids, names, span);
    for (const row of part) kept.set(row, byName(answers[row.id]));
  }
}

/** Fetches what `kept` lacks. An entry is a curve, null if it was not sent, or text that says what cannot be read. */
async function load(rows, wanted, span) {
  if (keptFor !== String(span)) [kept, keptFor, resets] = [new WeakMap(), String(span), resets + Number(!span)];
  const problemsOf = (row) => Object.values(kept.get(row)).filter((each) => typeof each === "string");
  const namesOf = (row) => Object.keys(kept.get(row)).filter((name) => typeof kept.get(row)[name] !== "string");
  const old = rows.filter((row) => row.status === "running" || !kept.has(row) || problemsOf(row).length);
  await fetchCurves(old, wanted ? [wanted] : [], span);
  const known = [...new Set(rows.flatMap(namesOf))];
  const shown = known.includes(wanted) ? [wanted] : known.slice(0, CURVES_AT_FIRST);
  const lacking = rows.filter((row) => shown.some((name) => kept.get(row)[name] === null));
  await fetchCurves(lacking, shown, span);
  return { known, shown, problems: rows.flatMap(problemsOf) };
}

/** An exponential moving average, without its pull towards 0 at the start. */
function smoothed({ x, y, mean }, weight) {
  let [sum, total] = [0, 0];
  const smooth = (value) => {
    if (value === null) return null;
    [sum, total] = [weight * sum + value, weight * total + 1];
    return sum / total;
  };
  return { x: mean?.x ?? x, y: (mean?.y ?? y).map(smooth) };
}

/** The mean and deviation at each step of any curve, over the curves that span it. */
function averaged(curves) {
  if (curves.length === 1) return curves[0];
  const x = [...new Set(curves.flatMap((curve) => curve.x))].sort((a, b) => a - b);
  const places = curves.map(() => 0);
  const valueAt = (step, curve, index) => {
    while (curve.x[places[index]] < step) places[index] += 1;
    const at = places[index];
    if (curve.x[at] === step) return curve.y[at] ?? "nan";
    if (at === 0 || at === curve.x.length) return undefined;
    const [before, after] = [curve.y[at - 1], curve.y[at]];
    return before === null || after === null
      ? "nan"
      : before + ((after - before) * (step - curve.x[at - 1])) / (curve.x[at] - curve.x[at - 1]);
  };
  const spreads = x.map((step) => spread(curves.map((curve, index) => valueAt(step, curve, index))));
  return { x, y: spreads.map(({ mean }) => (isNumber(mean) ? mean : null)), std: spreads.map(({ std }) => std ?? 0) };
}

function traces(entry, curves, { colour, weight, names, isLog }) {
  const raw = averaged(curves);
  const { x, y, std } = weight ? averaged(curves.map((curve) => smoothed(curve, weight))) : raw;
  const [first] = entry.pooled;
  const isFaint = first.superseded || !["done", "running"].includes(first.status);
  const title = curves.length > 1 ? `mean of ${curves.length} runs` : short(first);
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
  if (std) {
    const edge = (sign) =>
      y.map((mean, at) => (mean === null ? null : Math.max(mean + sign * std[at], isLog ? mean / 10 : -Infinity)));
    behind.push(
      { ...quiet, x, y: edge(-1), line: { width: 0 } },
      { ...quiet, x, y: edge(1), line: { width: 0 }, fill: "tonexty", fillcolor: `${colour}28` },
    );
  }
  return [...behind, line];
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
  const drawn = list.slice(0, count);
  const zoom = state.zoom?.split("_").map(Number);
  const span = zoom?.length === 2 && zoom.every(Number.isFinite) ? zoom : undefined;
  const { known, shown, problems } = await load(
    drawn.flatMap((entry) => entry.pooled),
    state.curve,
    span,
  );
  const by = colourBy(state.colour, rows, names);
  const colour = colours ?? colouring(rows, by);
  const [weight, logx, logy] = [Math.min(Number(state.smooth) || 0, 0.99), isOn(state.logx), isOn(state.logy)];
  const figures = shown.map((name) => {
    const all = drawn.flatMap((entry) => {
      const own = entry.pooled.map((row) => kept.get(row)[name]).filter((curve) => curve?.x);
      return own.length ? traces(entry, own, { colour: colour.of(entry), weight, names, isLog: logy }) : [];
    });
    const lines = all.filter((trace) => trace.meta);
    const steps = logx ? lines.flatMap(({ x }) => x).filter((step) => step > 0) : [];
    const first = steps.reduce((a, b) => Math.min(a, b), 1);
    const range = span?.map((end) => (logx ? Math.log10(end > 0 ? end : first) : end));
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
    legend: [...(colour.legend ?? []), ...(hasOld ? [el("span", {}, "A dotted line is stale or superseded.")] : [])],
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
