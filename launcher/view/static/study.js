// The rules of `launcher ls`: what varies, what is averaged together, and in what order.

export const isNumber = (value) => typeof value === "number";

export function text(value, digits = 6) {
  if (!isNumber(value)) return value ?? "–";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

/** Numbers, then text, then what is absent. */
export function order(a, b) {
  const kind = (value) => (isNumber(value) ? 0 : value === undefined ? 2 : 1);
  return kind(a) - kind(b) || (a < b ? -1 : a > b ? 1 : 0);
}

export const distinct = (rows, name) => [...new Set(rows.map((row) => row.cells[name]))].sort(order);
export const marks = (row) => [row.non_finite && "non-finite", row.stale && "stale"].filter(Boolean);
export const statusText = (row) => (marks(row).length ? `${row.status} (${marks(row).join(", ")})` : row.status);

/** Runs are ranked and averaged only within a tier. The first two have finished. */
const tier = (row) =>
  row.status === "done"
    ? Number(row.non_finite)
    : 2 + ["failed", "interrupted", "killed", "pruned", "running"].indexOf(row.status);

export function varied(columns, rows) {
  const differs = ({ name }) => rows.some((row) => row.cells[name] !== rows[0].cells[name]);
  return columns
    .filter((column) => column.kind === "setting" && !column.hidden && differs(column))
    .map(({ name }) => name);
}

export function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const label = JSON.stringify(key(item));
    if (groups.has(label)) groups.get(label).push(item);
    else groups.set(label, [item]);
  }
  return [...groups.values()];
}

export function spread(values) {
  if (values.some((value) => ["nan", "inf", "-inf"].includes(value))) return { mean: "nan" };
  const numbers = values.filter(isNumber);
  if (!numbers.length) return {};
  const mean = numbers.reduce((sum, value) => sum + value) / numbers.length;
  const squares = numbers.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { mean, std: numbers.length > 1 ? Math.sqrt(squares / (numbers.length - 1)) : undefined };
}

/** An entry is a line of the table: one run, or one setting with all its seeds. */
export function entries(rows, columns, names, overSeeds) {
  if (!overSeeds)
    return rows.map((row) => ({ runs: [row], pooled: [row], cells: row.cells, tier: tier(row), lost: 0 }));
  const preferred = (a, b) => tier(a) - tier(b) || a.stale - b.stale || order(b.started, a.started);
  const once = groupBy(rows, (row) => names.map((name) => row.cells[name])).map((same) => same.sort(preferred)[0]);
  const by = names.filter((name) => name !== "seed");
  return groupBy(once, (row) => by.map((name) => row.cells[name])).map((runs) => {
    const best = Math.min(...runs.map(tier));
    const pooled = runs.filter((row) => tier(row) === best);
    const lost = Number(runs.some((row) => row.non_finite || !["done", "running"].includes(row.status)));
    const entry = { runs, pooled, cells: { ...pooled[0].cells }, stds: {}, tier: best, lost };
    for (const { name } of columns.filter((column) => column.kind !== "setting")) {
      const { mean, std } = spread(best < 2 ? pooled.map((row) => row.cells[name]) : []);
      [entry.cells[name], entry.stds[name]] = [mean, std];
    }
    return entry;
  });
}

export function sorted(list, columns, names, sort = "") {
  const [name, sign] = [sort.replace(/^-/, ""), sort.startsWith("-") ? -1 : 1];
  const isResult = name === "seconds" || columns.some((column) => column.name === name && column.kind === "metric");
  const value = (entry) =>
    name === "status" ? entry.tier : entry.cells[name] === "nan" ? undefined : entry.cells[name];
  const lacks = (entry) => Number(entry.lost || new Set(entry.pooled.map((row) => name in row.cells)).size > 1);
  return list.sort((a, b) => {
    const [x, y] = [value(a), value(b)];
    let result = isResult ? a.tier - b.tier || (a.stds ? lacks(a) - lacks(b) : 0) : 0;
    result ||= x === undefined || y === undefined ? order(x, y) : sign * order(x, y);
    for (const other of names) result ||= order(a.cells[other], b.cells[other]);
    return result;
  });
}

export function tally(rows, except = "") {
  const groups = groupBy(rows, statusText).sort((a, b) => tier(a[0]) - tier(b[0]));
  return groups
    .filter(([row]) => statusText(row) !== except)
    .map((same) => `${same.length.toLocaleString("en")} ${statusText(same[0])}`)
    .join(", ");
}
