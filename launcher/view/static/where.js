// The conditions of --where, for a report, which has no server to ask.

import { byName, numberOf } from "study";

// A name may hold operators inside quotes or brackets, and a colon as in `mAP@0.5:0.95 > 0.3`.
const NAME = /"[^"]+"|'[^']+'|(?:[([{][^)\]}]*[)\]}]|:(?=[\d.]+\s*[<>])|[^<>=!:])+/;
const CONDITION = new RegExp(`^(${NAME.source})\\s*(<=|>=|==|!=|<|>|=|:)\\s*(.+)$`, "s");
const ORDERINGS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const WORDS = byName({ true: "True", yes: "True", false: "False", no: "False", none: "None", null: "None" });

/** Splits at the commas outside quotes and brackets. */
function split(text) {
  const parts = [""];
  let depth = 0;
  for (const [piece] of text.matchAll(/"[^"]*"|'[^']*'|./gs)) {
    depth += "([{".includes(piece) - ")]}".includes(piece);
    if (piece === "," && depth <= 0) parts.push("");
    else parts[parts.length - 1] += piece;
  }
  return parts.map((part) => part.trim()).filter(Boolean);
}

function reader(name, { columns, rows }) {
  if (["id", "status"].includes(name)) return (row) => row[name];
  if (["stale", "superseded", "non_finite"].includes(name)) return (row) => WORDS[row[name]];
  const exact = columns.filter((each) => [each.name, each.key].includes(name));
  const found = exact.length
    ? exact
    : columns.filter((each) => each.kind === "setting" && each.key.endsWith(`.${name}`));
  if (found.length > 1)
    throw new Error(`Filter: '${name}' is ambiguous. Write ${found.map((each) => each.name).join(" or ")}.`);
  if (found.length) return (row) => (Object.hasOwn(row.cells, found[0].name) ? row.cells[found[0].name] : undefined);
  if (name === "parent" && rows.some((row) => row.parent)) return (row) => row.parent ?? undefined;
  throw new Error(
    `Filter: no hparam or metric '${name}' in these runs. They have: ${columns.map((each) => each.name).join(", ")}.`,
  );
}

const asNumber = (text) => Number(text.replaceAll("_", ""));
const unquoted = (text) => text.replace(/^(["'])(.*)\1$/s, "$2");
const likeness = (text) =>
  text
    .replace(/[\s"']|,(?=\))/g, "")
    .replaceAll("(", "[")
    .replaceAll(")", "]");

/** The test for one wanted value. As in `ls`, a rounded number or a short name matches only if nothing does exactly. */
function equality(name, text, values) {
  const [number, word] = [asNumber(text), unquoted(text)];
  const exact = (value) => value === word || value === number || value === WORDS[text.toLowerCase()];
  if (name === "tags") return (value) => value.split(", ").includes(word);
  if (name === "gin_file") return (value) => value.split(" + ").some((file) => `/${file}`.endsWith(`/${word}`));
  if (values.some(exact)) return exact;
  if (values.every((value) => typeof value === "number") && values.length && Number.isNaN(number))
    throw new Error(`Filter: '${word}' is text, and the values of ${name} are numbers.`);
  return (value) => {
    if (typeof value === "number") return Number(value.toPrecision(6)) === number;
    if (["id", "parent"].includes(name)) return value.startsWith(word);
    if (name === "error") return value.startsWith(`${word}:`);
    if (name === "job") return value.endsWith(`:${word}`) || value.endsWith(`/${word}`);
    const bare = (reference) => `.${reference.replace(/^@|\(\)$/g, "")}`;
    return value.startsWith("@") ? bare(value).endsWith(bare(word)) : likeness(value) === likeness(text);
  };
}

function test(part, table) {
  const [, written, sign, text] = CONDITION.exec(part) ?? [];
  if (!text || (!/^["'[({]/.test(text) && /[<>=]|\s(and|or)\s/.test(text)))
    throw new Error(`Filter: '${part}' is not a condition. Write conditions like 'lr < 0.01, opt: adam'.`);
  const name = unquoted(written.trim());
  const read = reader(name, table);
  const values = [...new Set(table.rows.map(read))].filter((value) => value !== undefined);
  if (sign in ORDERINGS) {
    const size = (value) => (["True", "False"].includes(value) ? undefined : numberOf(value));
    const isNumeric = values.some((value) => size(value) !== undefined);
    const bound = isNumeric ? asNumber(text) : unquoted(text);
    if (Number.isNaN(bound)) throw new Error(`Filter: cannot tell whether ${part}.`);
    const near = equality(name, text, values);
    const meets = (value) => ORDERINGS[sign](near(value) ? bound : isNumeric ? size(value) : value, bound);
    return (row) => read(row) !== undefined && meets(read(row));
  }
  const holdsLists = values.some((value) => /^[[(]/.test(value));
  const isChoice = /^[[(]/.test(text) && (!holdsLists || /^.\s*[[(]/.test(text));
  const tests = (isChoice ? split(text.slice(1, -1)) : [text]).map((each) => equality(name, each, values));
  return (row) => (read(row) !== undefined && tests.some((each) => each(read(row)))) !== (sign === "!=");
}

export function matching(where, table) {
  const tests = split(where).map((part) => test(part, table));
  return table.rows.filter((row) => tests.every((each) => each(row))).map((row) => row.id);
}
