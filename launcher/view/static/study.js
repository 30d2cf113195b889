// The rules of `launcher ls`: what varies, what is averaged together, and in what order.

export const isNumber = (value) => typeof value === "number";

export function text(value, digits = 6) {
  if (!isNumber(value)) return value ?? "–";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e15 ? rounded.toExponential() : String(rounded);
}

/** A value that looks typed by hand, such as 0.9999999, is not rounded. */
export const settingText = (value, digits) =>
  text(value, isNumber(value) && Number(value.toPrecision(9)) === value ? 9 : digits);

/** Has no inherited names, so that a metric may be called `constructor`. */
export const byName = (values) => Object.assign(Object.create(null), values);

const WORDS = byName({ True: 1, False: 0, inf: Infinity, "-inf": -Infinity, nan: NaN });

/** Booleans, and the numbers that JSON cannot hold, arrive as text. Undefined for any other text. */
export const numberOf = (value) =>
  isNumber(value) ? value : (WORDS[value] ?? (/^-?\d{16,}$/.test(value) ? Number(value) : undefined));

const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
const itemsOf = (list) => (list.match(/[^()[\], ]+/g) ?? []).map((item) => (Number.isNaN(+item) ? item : +item));

function kindOf(value) {
  if (numberOf(value) !== undefined) return value === "nan" ? 1 : 0;
  return value === undefined ? 5 : /^(None$|\{)/.test(value) ? 4 : /^[[(]/.test(value) ? 3 : 2;
}

/** Numbers, NaN, text, lists, None, and then what is absent. */
export function order(a, b) {
  if (a === b) return 0;
  const kind = kindOf(a);
  if (kind !== kindOf(b)) return kind - kindOf(b);
  if (kind !== 3) return compare(numberOf(a), numberOf(b)) || compare(a, b);
  const [first, second] = [itemsOf(a), itemsOf(b)];
  const differences = first.slice(0, second.length).map((item, at) => order(item, second[at]));
  return differences.find(Boolean) ?? (first.length - second.length || compare(b, a));
}

export const distinct = (rows, name) => [...new Set(rows.map((row) => row.cells[name]))].sort(order);
export const marks = (row) =>
  [row.non_finite && "non-finite", row.superseded ? "superseded" : row.stale && "stale"].filter(Boolean);
export const statusText = (row) => (marks(row).length ? `${row.status} (${marks(row).join(", ")})` : row.status);

const UNFINISHED = ["failed", "interrupted", "killed", "pruned", "running"];

/** Runs are ranked only within a tier. The first has a result that counts. */
const tier = (row) => 1 + UNFINISHED.indexOf(row.status) + 6 * row.superseded;

const byPool = (a, b) => a.pool.map((part, at) => compare(part, b.pool[at])).find(Boolean) ?? 0;
const ageOf = (row) => row.pool[2];

/** One run for each setting and seed. */
export function once(rows, names) {
  const key = (row) => [row.seed, ...names.map((name) => name !== "seed" && row.cells[name])];
  return groupBy(rows, key).map((same) => same.sort((a, b) => byPool(a, b) || order(b.started, a.started))[0]);
}

/** Those of a setting's runs that may be averaged. */
export function firstPool(rows) {
  const first = rows.reduce((a, b) => (byPool(a, b) <= 0 ? a : b));
  return rows.filter((row) => !byPool(row, first));
}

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

/** Of the finite values, or if there are none of the other numbers. */
export function spread(values) {
  const all = values.map(numberOf).filter(isNumber);
  const numbers = all.some(Number.isFinite) ? all.filter(Number.isFinite) : all;
  if (!numbers.length) return {};
  const isConstant = numbers.every((value) => value === numbers[0]);
  const mean = isConstant ? numbers[0] : numbers.reduce((sum, value) => sum + value) / numbers.length;
  if (!Number.isFinite(mean)) return { mean: mean > 0 ? "inf" : mean < 0 ? "-inf" : "nan" };
  const squares = numbers.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { mean, std: numbers.length > 1 ? Math.sqrt(squares / (numbers.length - 1)) : undefined };
}

/** An entry is a line of the table: one run, or one setting with all its seeds. */
export function entries(rows, columns, names, overSeeds) {
  if (!overSeeds)
    return rows.map((row) => ({ runs: [row], pooled: [row], cells: row.cells, tier: tier(row), lost: 0 }));
  const by = names.filter((name) => !columns.some((column) => column.name === name && column.seed));
  const inForce = rows.filter((row) => !row.superseded);
  return groupBy(once(inForce, names), (row) => by.map((name) => row.cells[name])).map((runs) => {
    const pooled = firstPool(runs);
    const best = tier(pooled[0]);
    const own = runs.filter((row) => !row.stale || ageOf(row) <= ageOf(pooled[0]));
    const lost = Number(own.some((row) => !["done", "running"].includes(row.status)));
    const entry = { runs, pooled, cells: byName(pooled[0].cells), stds: byName(), tier: best, lost };
    for (const { name } of columns.filter((column) => column.kind !== "setting")) {
      const { mean, std } = spread(best === 0 ? pooled.map((row) => row.cells[name]) : []);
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
  const lacks = (entry) =>
    Number(entry.lost || entry.pooled.some((row) => !Number.isFinite(numberOf(row.cells[name]))));
  const diverged = (entry) => Number(["nan", "inf", "-inf"].includes(entry.cells[name]));
  return list.sort((a, b) => {
    const [x, y] = [value(a), value(b)];
    let result = isResult ? a.tier - b.tier || diverged(a) - diverged(b) || (a.stds ? lacks(a) - lacks(b) : 0) : 0;
    result ||= x === undefined || y === undefined ? order(x, y) : sign * order(x, y);
    if (isResult) result ||= ageOf(a.pooled[0]) - ageOf(b.pooled[0]);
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
