// Charts of a metric's final value: against one hparam, against two, and beside all of them.

import { el } from "dom";
import {
  axis,
  colourBy,
  colouring,
  describe,
  GREY,
  isOn,
  literal,
  menu,
  pick,
  plain,
  SHADES,
  scaled,
  shade,
  theme,
  toggle,
  wantsLog,
} from "plot";
import { link } from "state";
import { distinct, firstPool, groupBy, isNumber, once, order, settingText, spread, statusText, text } from "study";

const MOST_PARALLEL_LINES = 500;
const SCALE = SHADES.map((colour, index) => [index / (SHADES.length - 1), colour]);

const isStale = (entry) => entry.pooled[0].stale;
const symbolOf = (entry) => (isStale(entry) ? "circle-open" : "circle");

/** What these charts share. Only a finished run has a final value. */
function prepare({ list, rows, names, metrics, state }) {
  const numeric = metrics.filter((name) => list.some((entry) => isNumber(entry.cells[name])));
  const metric = pick(
    state.metric,
    [state.sort?.replace(/^-/, ""), ...numeric.filter((name) => /val.*loss/.test(name)), ...numeric].filter((name) =>
      numeric.includes(name),
    ),
  );
  const widest = [...names].sort(
    (a, b) => (a === "seed") - (b === "seed") || distinct(rows, b).length - distinct(rows, a).length,
  );
  const finished = list.filter((entry) => entry.tier === 0 && isNumber(entry.cells[metric]));
  const values = finished.map((entry) => entry.cells[metric]);
  const hover = (entry) =>
    `<b>${literal(metric)}: ${literal(text(entry.cells[metric], 5))}</b>, ${statusText(entry.pooled[0])}<br>${describe(entry, names)}`;
  const about = (some) => ({
    hoverinfo: "text",
    text: some.map(hover),
    customdata: some.map((entry) => link({ run: entry.pooled[0].id })),
  });
  const pruned = list.filter((entry) => entry.pooled[0].status === "pruned" && !entry.pooled[0].superseded);
  const crosses = {
    mode: "markers",
    marker: { symbol: "x-thin", size: 7, line: { color: GREY, width: 1.3 } },
    ...about(pruned),
    text: pruned.map((entry) => `pruned<br>${describe(entry, names)}`),
  };
  const notes = [
    pruned.length && "× pruned",
    finished.some(isStale) && "Stale results are open circles, or marked (stale).",
    rows.some((row) => row.superseded) && "Superseded runs are left out.",
  ];
  const legend = notes.filter(Boolean).map((note) => el("span", {}, note));
  return {
    metric,
    widest,
    finished,
    values,
    about,
    pruned,
    crosses,
    legend,
    control: menu("Metric", "metric", plain(numeric), metric),
  };
}

/** An hparam's axis, and where a row is on it. */
function along(rows, name, setting) {
  const values = distinct(rows, name);
  if (values.every((value) => isNumber(value) || value === undefined)) {
    const isLog = isOn(setting, wantsLog(values));
    return { isLog, isNumeric: true, axis: scaled(name, values, isLog), at: (entry) => entry.cells[name] };
  }
  const ticks = {
    tickvals: values.map((_, index) => index),
    ticktext: values.map((value) => literal(settingText(value))),
    range: [-0.5, values.length - 0.5],
  };
  return { axis: axis(name, ticks), at: (entry) => values.indexOf(entry.cells[name]) };
}

export function againstOne(view) {
  const { metric, widest, finished, values, about, pruned, crosses, legend, control } = prepare(view);
  const { rows, names, state } = view;
  if (!finished.length || !widest.length)
    return { nothing: "This needs a finished run with a metric, and an hparam that varies." };
  const name = pick(state.x, widest);
  const others = names.filter((other) => other !== name);
  const by = colourBy(state.colour, rows, others);
  const [x, colour, isLog] = [along(rows, name, state.xlog), colouring(rows, by), isOn(state.ylog, wantsLog(values))];
  const traces = groupBy(finished, (entry) => others.map((other) => entry.cells[other])).map((line) => {
    line.sort((a, b) => order(x.at(a), x.at(b)));
    const color = colour.of(line[0]);
    const errors = {
      array: line.map((entry) => entry.stds?.[metric] ?? 0),
      visible: Boolean(line[0].stds),
      color,
      thickness: 1,
      width: 3,
    };
    const points = { x: line.map(x.at), y: line.map((entry) => entry.cells[metric]), error_y: errors, ...about(line) };
    return {
      ...points,
      mode: x.isNumeric ? "lines+markers" : "markers",
      marker: { size: 7, color, symbol: line.map(symbolOf) },
      line: { color, width: 1.5 },
    };
  });
  traces.push({ ...crosses, x: pruned.map(x.at), y: pruned.map(() => 0.98), yaxis: "y2" });
  const layout = {
    xaxis: x.axis,
    yaxis: scaled(metric, values, isLog),
    yaxis2: { overlaying: "y", visible: false, range: [0, 1], fixedrange: true },
  };
  return {
    figures: [{ label: `${metric} against ${name}`, traces, layout }],
    legend: [...colour.legend, ...legend],
    controls: [
      control,
      menu("Against", "x", plain(widest), name),
      menu("Colour", "colour", [...plain(others), ["-", "none"]], by ?? "-"),
      x.isNumeric && toggle("Log x", "xlog", x.isLog),
      toggle("Log y", "ylog", isLog),
    ],
  };
}

function colourScale(values, metric, isLog) {
  const place = (value) => (isLog ? Math.log10(value) : value);
  const [low, high] = [Math.min, Math.max].map((end) =>
    values
      .map(place)
      .filter(Number.isFinite)
      .reduce((a, b) => end(a, b), end()),
  );
  const tickvals = [0, 1, 2, 3, 4].map((part) => low + ((high - low) * part) / 4);
  const ticktext = tickvals.map((tick) => text(isLog ? 10 ** tick : tick, 3));
  return {
    place,
    colorbar: { title: { text: literal(metric), side: "right" }, tickvals, ticktext, thickness: 12, outlinewidth: 0 },
  };
}

export function againstTwo(view) {
  const { metric, widest, finished, values, about, pruned, crosses, legend, control } = prepare(view);
  const { rows, state } = view;
  if (!finished.length || widest.length < 2)
    return { nothing: "This needs a finished run with a metric, and two hparams that vary." };
  const across = pick(state.x, widest);
  const rest = widest.filter((name) => name !== across);
  const up = pick(state.y, rest);
  const [xs, ys, isLog] = [distinct(rows, across), distinct(rows, up), isOn(state.ylog, wantsLog(values))];
  const { place, colorbar } = colourScale(values, metric, isLog);
  const cellOf = (entry) => [entry.cells[across], entry.cells[up]];
  let figure;
  if (4 * groupBy(rows, cellOf).length >= xs.length * ys.length) {
    const soundest = (same) => {
      const runs = same.map((entry) => entry.pooled[0]);
      const used = new Set(firstPool(once(runs, view.all)));
      return same.filter((entry) => used.has(entry.pooled[0]));
    };
    const cells = groupBy(finished, cellOf)
      .map(soundest)
      .map((same) => ({
        x: xs.indexOf(same[0].cells[across]),
        y: ys.indexOf(same[0].cells[up]),
        mark: isStale(same[0]) ? " (stale)" : "",
        count: same.flatMap((entry) => entry.pooled).length,
        mean: spread(same.map((entry) => entry.cells[metric])).mean,
      }));
    const grid = (read) => {
      const result = ys.map(() => xs.map(() => null));
      for (const cell of cells) result[cell.y][cell.x] = read(cell);
      return result;
    };
    const ticks = (name, all) =>
      axis(name, {
        tickvals: all.map((_, index) => index),
        ticktext: all.map((value) => literal(settingText(value, 3))),
        showgrid: false,
      });
    const map = {
      type: "heatmap",
      z: grid(({ mean }) => place(mean)),
      colorscale: SCALE,
      colorbar,
      xgap: 2,
      ygap: 2,
      hoverongaps: false,
      hoverinfo: "text",
      hovertext: grid(({ mean, count, mark }) => `${text(mean, 5)}${mark}, from ${count} run${count > 1 ? "s" : ""}`),
    };
    if (xs.length * ys.length <= 120)
      Object.assign(map, {
        text: grid(({ mean, mark }) => text(mean, 3) + mark).map((line) => line.map((cell) => cell ?? "")),
        texttemplate: "%{text}",
      });
    const marked = {
      ...crosses,
      x: pruned.map((entry) => xs.indexOf(entry.cells[across]) + 0.4),
      y: pruned.map((entry) => ys.indexOf(entry.cells[up])),
    };
    figure = { traces: [map, marked], layout: { xaxis: ticks(across, xs), yaxis: ticks(up, ys) } };
    if (cells.length < finished.length)
      legend.push(el("span", {}, "A cell is the mean over the other hparams. Filter to fix them."));
  } else {
    const [x, y] = [along(rows, across), along(rows, up)];
    const symbol = finished.map(symbolOf);
    const marker = { size: 12, symbol, color: values.map(place), colorscale: SCALE, colorbar, showscale: true };
    const traces = [
      { ...crosses, x: pruned.map(x.at), y: pruned.map(y.at) },
      { mode: "markers", x: finished.map(x.at), y: finished.map(y.at), marker, ...about(finished) },
    ];
    figure = { traces, layout: { xaxis: x.axis, yaxis: y.axis } };
  }
  return {
    figures: [{ label: `${metric} over ${across} and ${up}`, ...figure }],
    legend,
    controls: [
      control,
      menu("Across", "x", plain(widest), across),
      menu("Up", "y", plain(rest), up),
      toggle("Log colour", "ylog", isLog),
    ],
  };
}

/** Where a value is on one of the parallel axes, from 0 to 1, and the values to write beside it. */
function upright(values) {
  const present = values.filter((value) => value !== undefined);
  if (!present.every(isNumber) || present.length < 2) {
    const at = (value) => (value === undefined ? null : (present.indexOf(value) + 0.5) / present.length);
    return { at, ticks: present.length > 10 ? [] : present, isExact: true };
  }
  const [place, back] = wantsLog(present) ? [Math.log10, (value) => 10 ** value] : [Number, Number];
  const [low, high] = [place(present[0]), place(present.at(-1))];
  const ticks = present.length <= 6 ? present : [0, 1, 2, 3, 4].map((part) => back(low + ((high - low) * part) / 4));
  return {
    at: (value) => (isNumber(value) ? (place(value) - low) / (high - low) : null),
    ticks,
    isExact: ticks === present,
  };
}

/** Drawn as plain lines, since plotly's own kind needs WebGL, which a remote desktop may lack. */
export function parallel(view) {
  const { metric, finished, pruned, about, control } = prepare(view);
  if (!finished.length || !view.names.length)
    return { nothing: "This needs a finished run with a metric, and an hparam that varies." };
  const names = [...view.names, metric];
  const axes = names.map((name) => upright(distinct(name === metric ? finished : view.rows, name)));
  const drawn = [...finished, ...pruned].slice(0, MOST_PARALLEL_LINES);
  const traces = drawn.reverse().map((entry) => {
    const isFinished = entry.tier === 0;
    const y = names.map((name, index) => (name === metric && !isFinished ? null : axes[index].at(entry.cells[name])));
    const {
      text: [hover],
      customdata: [meta],
    } = about([entry]);
    const color = isFinished ? shade(y.at(-1)) : GREY;
    return {
      y,
      mode: "lines+markers",
      marker: { size: isStale(entry) ? 8 : 4, symbol: symbolOf(entry) },
      connectgaps: true,
      line: { color, width: isFinished ? 1.8 : 1 },
      opacity: isFinished ? 0.85 : 0.25,
      hoverinfo: "text",
      text: isFinished ? hover : `pruned<br>${describe(entry, view.names)}`,
      meta,
    };
  });
  const annotations = axes.flatMap(({ at, ticks, isExact }, x) =>
    ticks.map((tick) => ({
      x,
      y: at(tick),
      text: literal((isExact && names[x] !== metric ? settingText : text)(tick, 3)),
      showarrow: false,
      xanchor: x ? "left" : "right",
      xshift: x ? 4 : -4,
      bgcolor: `${theme().card}cc`,
      font: { size: 11 },
    })),
  );
  const xaxis = axis("", {
    tickvals: names.map((_, index) => index),
    ticktext: names.map(literal),
    side: "top",
    gridcolor: GREY,
    showline: false,
    range: [-0.3, names.length - 0.7],
    fixedrange: true,
  });
  const notes = [
    pruned.length && "Grey lines were pruned.",
    finished.some(isStale) && "Lines with open circles are stale.",
    drawn.length < finished.length + pruned.length && `The first ${MOST_PARALLEL_LINES} rows are drawn.`,
  ];
  return {
    figures: [
      {
        label: `${metric} beside each hparam`,
        traces,
        layout: { xaxis, yaxis: { visible: false, range: [-0.06, 1.06], fixedrange: true }, annotations },
      },
    ],
    legend: notes.filter(Boolean).map((note) => el("span", {}, note)),
    controls: [control],
  };
}
