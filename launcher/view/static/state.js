// All that the user has chosen is in the address, after the #.

export const read = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function link(changes) {
  const entries = Object.entries({ ...read(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

/** Without a new entry in the history, which is kept for opening runs. */
export function change(changes) {
  location.replace(location.href.split("#")[0] + link(changes));
}

export const selected = () => new Set((read().selected ?? "").split(".").filter(Boolean));
export const short = (row) => row.id.slice(0, 8);
